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
    """The window of every layer, if they all have the same one."""
    layer_windows: tuple[int | None, ...] = ()
    """Each layer's window, or None for the whole context. It may be empty if they are all alike."""
    config: dict[str, Any] = Field(default={}, exclude=True, repr=False)
    """All of config.json."""

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def windows(self) -> list[int]:
        """The distinct attention windows that a request can cross, shortest first."""
        return sorted(set(self.window_pattern) - {self.limits.max_seq_len})

    @property
    def window_pattern(self) -> list[int]:
        """The windows as TensorRT-LLM's runtimes take them: a list that repeats over the layers.

        An engine does not know its windows, so every runtime must be given these. The list is
        empty if no window is shorter than the engine's longest sequence.
        """
        longest = self.limits.max_seq_len
        stated = self.layer_windows or (self.attention_window,)
        sizes = [min(window or longest, longest) for window in stated]
        period = next(n for n in range(1, len(sizes) + 1) if sizes[n:] == sizes[:-n])
        return sizes[:period] if min(sizes) < longest else []

    def request_limits(self, chunked_context: bool = False) -> Limits:
        """Return what a batching runtime answers in full; `max_input_len` is the longest prompt."""
        max_seq_len, prompt = self.limits.max_seq_len, self.limits.max_input_len
        if self.toolchain == "tensorrt_llm":
            max_seq_len -= self.max_draft_len  # the builder added this much room for drafts
            plugins = self.config["build_config"].get("plugin_config") or {}
            # The C++ runtime keeps to the built max_input_len unless both of these are on.
            if plugins.get("context_fmha", True) and plugins.get("remove_input_padding", True):
                prompt = max_seq_len if chunked_context else self.limits.max_num_tokens
        changes = {"max_input_len": min(prompt, max_seq_len - 1), "max_seq_len": max_seq_len}
        return self.limits.model_copy(update=changes)


def read_engine(engine_dir: Path) -> EngineInfo:
    path = engine_dir / "config.json"
    config = read_json(path)
    try:
        model, build = config["pretrained_config"], config["build_config"]
        lora = build.get("lora_config") or {}
        has_lora = (build.get("plugin_config") or {}).get("lora_plugin")
        quantization = model.get("quantization") or {}
        windows = _layer_windows(model)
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
            attention_window=None if windows else model.get("sliding_window"),
            layer_windows=windows,
            config=config,
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is not an engine's config ({type(error).__name__}: {error}). Give the folder "
            "that the builder wrote, not the model or the checkpoint."
        ) from None


def _layer_windows(model: dict[str, Any]) -> tuple[int | None, ...]:
    """Return the layers' windows where they differ, from our own key or from Gemma 3's."""
    if windows := model.get("layer_windows"):
        return tuple(windows)
    if period := model.get("_sliding_window_pattern") or model.get("sliding_window_pattern"):
        layers = range(1, model["num_hidden_layers"] + 1)
        return tuple(model["sliding_window"] if layer % period else None for layer in layers)
    return ()
