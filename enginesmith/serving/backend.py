"""What Triton's `tensorrtllm` backend accepts, and the parameters that it needs."""

from typing import Any

from packaging.version import Version

from enginesmith.engine.info import EngineInfo
from enginesmith.serving.settings import ServingSettings
from enginesmith.values import DTYPE_BYTES

_GUIDED_DECODING_KEYS = ("tokenizer_dir", "guided_decoding_backend", "xgrammar_tokenizer_info_path")
_OPTIMAL_ADAPTER_RANK = 8


def backend_parameters(
    engine: EngineInfo, settings: ServingSettings, cached_adapters: int, with_draft: bool
) -> dict[str, Any]:
    """Those whose default differs between versions are always stated."""
    beams = engine.config["build_config"].get("max_beam_width", 1)
    can_reuse = bool(_plugins(engine).get("use_paged_context_fmha"))
    wants_reuse = with_draft if settings.kv_cache_reuse is None else settings.kv_cache_reuse
    wants_reuse |= engine.max_draft_len > 0  # such an engine does not load without it
    fraction = settings.cache_fraction(with_draft)
    parameters: dict[str, Any] = {
        "gpt_model_type": "inflight_fused_batching",
        "max_beam_width": beams,
        "decoding_mode": "beam_search" if beams > 1 else "top_k_top_p",
        "batch_scheduler_policy": settings.scheduler_policy,
        "kv_cache_free_gpu_mem_fraction": fraction,
        "max_tokens_in_paged_kv_cache": settings.kv_cache_max_tokens,
        "max_attention_window_size": ",".join(map(str, engine.window_pattern)) or None,
        "enable_kv_cache_reuse": wants_reuse and can_reuse,
        "enable_chunked_context": settings.chunked_context and can_reuse,
        "normalize_log_probs": False,
        "FORCE_CPU_ONLY_INPUT_TENSORS": "no",
    }
    if Version(engine.version).release >= (0, 19):  # these must exist, even if empty
        parameters |= dict.fromkeys(_GUIDED_DECODING_KEYS, "")
    if engine.lora:
        host_bytes = cached_adapters * adapter_bytes(engine)
        parameters |= {
            "lora_cache_max_adapter_size": engine.lora.max_rank,
            "lora_cache_optimal_adapter_size": min(engine.lora.max_rank, _OPTIMAL_ADAPTER_RANK),
            "lora_cache_gpu_memory_fraction": settings.adapter_gpu_fraction,
            "lora_cache_host_memory_bytes": host_bytes,
        }
    parameters |= settings.stated_parameters()
    return {key: value for key, value in parameters.items() if value is not None}


def _plugins(engine: EngineInfo) -> dict[str, Any]:
    return engine.config["build_config"].get("plugin_config") or {}


def adapter_bytes(engine: EngineInfo) -> int:
    """An upper bound on one adapter in the host cache: every module as wide as the widest.

    Modules are stored in whole slots, which can waste nearly as much again.
    """
    assert engine.lora is not None
    model = engine.config["pretrained_config"]
    hidden = model["hidden_size"]
    widest = hidden + max(model.get("intermediate_size") or 4 * hidden, 3 * hidden)
    rows = model["num_hidden_layers"] * len(engine.lora.modules) * engine.lora.max_rank
    return int(2 * rows * widest * DTYPE_BYTES[engine.dtype])
