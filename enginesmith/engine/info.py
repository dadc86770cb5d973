"""What a built engine really is. Both toolchains write TensorRT-LLM's config.json layout."""

from pathlib import Path
from typing import Any

from pydantic import Field

from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.machine import ToolchainName
from enginesmith.values import Dtype, Value


class Limits(Value):
    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int


class LoraCapacity(Value):
    """What adapters need of an engine, or what an engine has room for."""

    modules: tuple[str, ...]
    """TensorRT-LLM's names, such as attn_q, sorted."""
    max_rank: int


class EngineInfo(Value):
    toolchain: ToolchainName
    version: str
    dtype: Dtype
    tp_size: int
    pp_size: int
    vocab_size: int
    limits: Limits
    """As built. A runtime may accept more or less: ask it."""
    lora: LoraCapacity | None
    quantization: str | None
    max_draft_len: int
    attention_window: int | None
    config: dict[str, Any] = Field(default={}, exclude=True, repr=False)
    """All of config.json."""

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size


def read_engine(engine_dir: Path) -> EngineInfo:
    path = engine_dir / "config.json"
    config = read_json(path)
    try:
        model, build = config["pretrained_config"], config["build_config"]
        lora = build.get("lora_config") or {}
        has_lora = (build.get("plugin_config") or {}).get("lora_plugin")
        quantization = model.get("quantization") or {}
        return EngineInfo(
            toolchain=config.get("toolchain", "tensorrt_llm"),
            version=config["version"],
            dtype=model["dtype"],
            tp_size=model["mapping"]["tp_size"],
            pp_size=model["mapping"]["pp_size"],
            vocab_size=model["vocab_size"],
            limits=Limits.model_validate(build),
            lora=LoraCapacity(
                modules=tuple(sorted(lora["lora_target_modules"])), max_rank=lora["max_lora_rank"]
            )
            if has_lora
            else None,
            quantization=quantization.get("quant_algo") or quantization.get("kv_cache_quant_algo"),
            max_draft_len=build.get("max_draft_len") or 0,
            attention_window=model.get("sliding_window"),
            config=config,
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is not an engine's config ({type(error).__name__}: {error}). Give the folder "
            "that the builder wrote, not the model or the checkpoint."
        ) from None
