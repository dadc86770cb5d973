"""The values that pass between the reference and the judge."""

import re
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from enginesmith.engine.info import EngineInfo

Floats = NDArray[np.float64]

RIVALS = 8
GGUF_TYPE = re.compile(r"[IT]?Q(\d)")
"""Matches the name of a quantized type of llama.cpp's, and finds its number of bits."""


@dataclass(frozen=True)
class Continuation:
    """The tokens that a runtime chose after a prompt."""

    adapter: str | None
    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    end_ids: tuple[int, ...] = ()
    """If it stopped: its last choice was one of these."""

    def __len__(self) -> int:
        return len(self.output_ids) + bool(self.end_ids)

    def head(self, choices: int) -> Self:
        """Return the continuation of only the first choices."""
        if choices >= len(self):
            return self
        return replace(self, output_ids=self.output_ids[:choices], end_ids=())


@dataclass(frozen=True)
class Score:
    """What the reference makes of each choice in a continuation."""

    rivals: NDArray[np.int64]
    """The likeliest other tokens, best first."""
    leads: Floats
    """A rival's logit minus the chosen token's."""
    log_probs: Floats
    """The log-probability of the chosen token."""
    end_id: int | None = None
    """If the continuation stopped: the end id that the reference likes best there."""

    @property
    def regrets(self) -> Floats:
        """How far each chosen token's logit is below the best."""
        return np.maximum(self.leads[:, 0], 0)

    def head(self, choices: int) -> "Score":
        """Return the score of only the first choices."""
        if choices >= len(self.leads):
            return self
        return Score(self.rivals[:choices], self.leads[:choices], self.log_probs[:choices])


Slicing = Literal["rank 0", "0.16", "0.16 down_proj", "0.16 attention"]


@dataclass(frozen=True)
class Fault:
    """A fault to build into the reference. The default is none."""

    scale: float = 1.0
    lost_module: str | None = None
    lost_layer: int | None = None
    slicing: Slicing | None = None
    tp_size: int = 1
    rope: Literal["scaling", "base", "scaling and base"] | None = None
    window_lost: bool = False
    unmerged: bool = False
    block: tuple[int, str] | None = None
    """A layer's number and `attention`, `query` or `mlp`, whose output is scaled."""
    block_scale: float = 1.0
    swapped_mlp: int | None = None
    """The layer whose gate and up projections change places."""
    kv_cache: Literal["FP8", "4-bit"] | None = None
    kv_rotation: Literal["halves", "pairs"] | None = None
    """If heads are rotated before they are rounded: how the engine lays out RoPE's two halves."""
    packed: bool = False
    """Noise rather than a fault: the packed arrays round B x scale to the adapter's own dtype."""

    def felt_by(self, adapter: str | None) -> "Fault":
        """Return the part of the fault that changes a request with this adapter, or with none."""
        if adapter:
            return self
        return replace(
            self, scale=1, lost_module=None, lost_layer=None, slicing=None, tp_size=1, packed=False
        )


NO_FAULT = Fault()


@dataclass(frozen=True)
class Precision:
    """How coarsely a healthy engine rounds."""

    dtype: str
    quantization: str | None = None
    """The format of its weights, if the reference does not hold those very weights."""
    activations: Literal["FP8", "INT8/32", "INT8/256"] | None = None
    """The format of what is multiplied by the weights. Integers come in blocks of that size."""
    kv_cache: str | None = None

    @classmethod
    def of(cls, engine: EngineInfo) -> Self:
        """Return an engine's precision. GPUs multiply float32 as TF32, with float16's ten bits."""
        dtype = "float16" if engine.dtype == "float32" else engine.dtype
        declared = engine.config.get("pretrained_config", {}).get("quantization") or {}
        weights = declared.get("quant_algo") if declared else engine.quantization
        return cls.of_format(dtype, weights, declared.get("kv_cache_quant_algo"))

    @classmethod
    def of_format(cls, dtype: str, weights: str | None, kv_cache: str | None = None) -> Self:
        """Return the precision for weights as TensorRT-LLM or GGUF names them: W4A16, FP8, Q4_0."""
        if weights is None or "A16" in weights:
            return cls(dtype, weights, None, kv_cache)
        if not GGUF_TYPE.match(weights):
            return cls(dtype, weights, "FP8", kv_cache)
        is_simple = weights.endswith(("_0", "_1", "_NL"))
        return cls(dtype, weights, "INT8/32" if is_simple else "INT8/256", kv_cache)

    def unpacked(self) -> Self:
        """Return the rounding that is left once the reference holds the engine's own weights."""
        return replace(self, quantization=None)


@dataclass(frozen=True)
class AdapterShape:
    """The modules and layers that an adapter changes."""

    modules: tuple[str, ...]
    layers: tuple[int, ...]
    scaling: float
    """Alpha over rank in its first module."""
