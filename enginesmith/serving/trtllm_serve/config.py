"""A release's configuration for trtllm-serve. Its keys are fields of upstream's `TorchLlmArgs`."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import yaml

from enginesmith.engine.info import EngineInfo
from enginesmith.engine.runtime import SERVE_INFO_FILE
from enginesmith.files import write_json
from enginesmith.mistakes import mistake
from enginesmith.model.spec import ModelSpec
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains.trtllm.staging import stage_model

CONFIG_FILE = "config.yaml"
TOKENIZER_FOLDER = "tokenizer"

_FEWEST_CACHED_ADAPTERS = 8
# The `serving` settings that go into kv_cache_config as they are, with their names there.
_CACHE_FIELDS = {
    "kv_cache_max_tokens": "max_tokens",
    "kv_cache_host_memory_bytes": "host_cache_size",
    "max_attention_window_size": "max_attention_window",
}
_TRANSLATED = (
    *_CACHE_FIELDS,
    "kv_cache_fraction",
    "kv_cache_reuse",
    "chunked_context",
    "scheduler_policy",
    "cached_adapters",
)


def plan_config(
    settings: ServingSettings,
    engine: EngineInfo,
    flags: dict[str, Any],
    *,
    adapters: int,
    has_tokenizer: bool,
) -> dict[str, Any]:
    """Return the configuration for resolved build flags, and refuse what it cannot express."""
    _check(settings, engine, has_tokenizer)
    stated = settings.model_dump(mode="json", include=set(_CACHE_FIELDS), exclude_none=True)
    config = {
        "tensor_parallel_size": engine.tp_size,
        "pipeline_parallel_size": engine.pp_size,
        **engine.request_limits(settings.chunked_context).model_dump(),
        "enable_chunked_prefill": settings.chunked_context,
        "scheduler_config": {"capacity_scheduler_policy": settings.scheduler_policy.upper()},
        "kv_cache_config": {
            "free_gpu_memory_fraction": settings.cache_fraction(with_draft=False),
            "enable_block_reuse": bool(settings.kv_cache_reuse),
            "tokens_per_block": flags["tokens_per_block"],
            **{_CACHE_FIELDS[name]: value for name, value in stated.items()},
        },
    }
    if modules := flags["lora_target_modules"]:  # without this, it ignores a request's adapter
        cached = settings.cached_adapters or max(adapters, _FEWEST_CACHED_ADAPTERS)
        config["lora_config"] = {
            "lora_target_modules": modules,
            "max_lora_rank": flags["max_lora_rank"],
            "max_loras": cached,
            "max_cpu_loras": cached,
        }
    return config


def write_folder(
    out: Path,
    config: dict[str, Any],
    engine: EngineInfo,
    gpu: str,
    tokenizer: Path,
    model: ModelSpec,
) -> None:
    """Write the configuration, the release's limits, and a tokenizer that trtllm-serve loads."""
    (out / CONFIG_FILE).write_text(yaml.safe_dump(config), encoding="utf-8")
    # Verdicts and benchmarks are keyed on a release's files, and hold for one kind of GPU only.
    info = engine.model_dump(mode="json") | {"config": engine.config, "gpu": gpu}
    write_json(out / SERVE_INFO_FILE, info)
    with tempfile.TemporaryDirectory() as scratch:
        stage_model(tokenizer, Path(scratch, "staged"), model)
        shutil.copytree(
            Path(scratch, "staged"), out / TOKENIZER_FOLDER, copy_function=shutil.copyfile
        )


def _check(settings: ServingSettings, engine: EngineInfo, has_tokenizer: bool) -> None:
    for name in settings.changed():
        if name not in _TRANSLATED:
            mistake(
                f"serving.{name} is Triton's, and has no counterpart in trtllm-serve. Remove it."
            )
    if not has_tokenizer:
        mistake("trtllm-serve needs a tokenizer, and the model has none. Add tokenizer.json to it.")
    tokens, length = settings.kv_cache_max_tokens, engine.limits.max_seq_len
    if tokens and tokens < length:
        mistake(
            f"serving.kv_cache_max_tokens ({tokens}) is below max_seq_len ({length}), so "
            "trtllm-serve would shorten long answers. Raise it, or lower build.max_seq_len."
        )
