"""What an engine or checkpoint folder holds, as the ranks and their owner both need it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith.engine.info import Limits, LoraCapacity, read_engine
from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.model.attention import ROPE_SCALINGS, context_length, rope_type
from enginesmith.model.families import BY_ARCHITECTURE

FORMAT_VERSION = 1
"""Raise it when the blocks' inputs or meaning change: engines' keys hold it."""
BLOCKS = ("attention", "mlp")
_CHECKPOINT_BATCH_SIZE = 8


@dataclass(frozen=True)
class Shape:
    """The model's arithmetic. Sizes are those of the whole model unless they say `rank`."""

    dtype: str
    tp_size: int
    pp_size: int
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    rope_base: float
    rope_scaling: dict[str, Any]
    windows: tuple[int | None, ...]
    """Each layer's attention window, or None for the whole context."""
    qk_norm: bool
    weight_bits: int | None = None
    """The size of the integers in the layers' matrices, if they are quantized."""

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def rank_layers(self) -> int:
        return self.layers // self.pp_size

    @property
    def rank_heads(self) -> int:
        return self.heads // self.tp_size

    @property
    def rank_kv_heads(self) -> int:
        return max(1, self.kv_heads // self.tp_size)

    @property
    def rank_intermediate_size(self) -> int:
        return self.intermediate_size // self.tp_size


@dataclass(frozen=True)
class EngineConfig:
    shape: Shape
    limits: Limits
    lora: LoraCapacity | None
    max_draft_len: int
    built_for: dict[str, str] | None
    """`torch` (the exact build) and `device`. None for a bare checkpoint."""


def read_config(folder: Path) -> EngineConfig:
    """Read an engine, or a checkpoint, whose only limit is the model's context."""
    path = folder / "config.json"
    config = read_json(path)
    if "pretrained_config" not in config:
        shape = _read_shape(config, path)
        context = context_length(shape.max_positions, shape.rope_scaling)
        limits = Limits(
            max_batch_size=_CHECKPOINT_BATCH_SIZE,
            max_input_len=context - 1,
            max_seq_len=context,
            max_num_tokens=context,
        )
        return EngineConfig(shape, limits, lora=None, max_draft_len=context, built_for=None)
    engine = read_engine(folder)
    if engine.toolchain != "torch":
        raise InputError(f"{folder} is a TensorRT-LLM engine. Run it with that toolchain.")
    if config.get("format_version") != FORMAT_VERSION or "built_for" not in config:
        raise InputError(
            f"{path} has format {config.get('format_version')}, and this enginesmith runs format "
            f"{FORMAT_VERSION}. Use the enginesmith that built it, or build it again."
        )
    shape = _read_shape(config["pretrained_config"], path)
    return EngineConfig(
        shape, engine.limits, engine.lora, engine.max_draft_len, config["built_for"]
    )


def _read_shape(model: dict[str, Any], path: Path) -> Shape:
    try:
        family = BY_ARCHITECTURE.get(model["architecture"])
        algorithm = (model.get("quantization") or {}).get("quant_algo")
        is_plain = model.get("weight_layout") == "plain"
        shape = Shape(
            dtype=model["dtype"],
            tp_size=model["mapping"]["tp_size"],
            pp_size=model["mapping"]["pp_size"],
            layers=model["num_hidden_layers"],
            hidden_size=model["hidden_size"],
            intermediate_size=model["intermediate_size"],
            heads=model["num_attention_heads"],
            kv_heads=model["num_key_value_heads"],
            head_size=model["head_size"],
            vocab_size=model["vocab_size"],
            max_positions=model["max_position_embeddings"],
            norm_epsilon=model["norm_epsilon"],
            rope_base=model["rotary_base"],
            rope_scaling=model.get("rotary_scaling") or {},
            windows=tuple(
                model.get("layer_windows")
                or [model.get("sliding_window")] * model["num_hidden_layers"]
            ),
            qk_norm=family is not None and family.qk_norm,
            weight_bits={"W8A16": 8, "W4A16": 4}.get(algorithm or "") if is_plain else None,
        )
        covered = {
            f"the architecture {model['architecture']}": family is not None,
            f"the activation {model['hidden_act']}": model["hidden_act"] in ("silu", "swish"),
            f"{rope_type(shape.rope_scaling)} RoPE": rope_type(shape.rope_scaling) in ROPE_SCALINGS,
            "TensorRT-LLM's quantized weights": not algorithm or shape.weight_bits is not None,
            "a parallel embedding": not model.get("use_parallel_embedding"),
            "uneven pipeline stages": shape.layers % shape.pp_size == 0,
        }
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(
            f"{path} is not a TensorRT-LLM checkpoint's config ({type(error).__name__}: {error}). "
            "Give an engine, or the folder that `enginesmith convert` wrote."
        ) from None
    if missing := [what for what, is_covered in covered.items() if not is_covered]:
        raise InputError(
            f"{path} needs {' and '.join(missing)}, which the torch toolchain does not run. "
            "Use the tensorrt_llm toolchain."
        )
    return shape
