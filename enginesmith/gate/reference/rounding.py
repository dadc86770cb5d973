"""Makes a float32 model round as an engine does, to measure how far healthy logits move.

Rounding each result, rather than running in half precision, needs no second copy of the weights,
gives the same floor on every device, and is fast on CPUs without half-precision instructions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from enginesmith.gate.reference.scores import GGUF_TYPE, Precision

_ALWAYS = {"linear", "embedding", "scaled_dot_product_attention", "silu", "gelu", "layer_norm"}
_ELEMENTWISE = {"add", "mul", "__add__", "__mul__"}
# Not a power of two, so that a weight which the dtype holds exactly is still rounded.
_OFF_GRID = 1.37


class Rounding(TorchFunctionMode):
    """While it is entered, every operation's operands and result are rounded to a precision."""

    def __init__(self, precision: Precision, inexact_weights: bool) -> None:
        super().__init__()
        self._dtype = getattr(torch, precision.dtype)
        self._precision = precision
        self._inexact_weights = inexact_weights

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if func is functional.linear:
            args = (self._inputs(args[0]), self._weight(args[1]), *args[2:])
        elif func is functional.scaled_dot_product_attention and self._precision.kv_cache:
            args = (*self._cached(*args[:3]), *args[3:])
        result = func(*args, **(kwargs or {}))
        if name in _ALWAYS or (name in _ELEMENTWISE and _are_activations(args)):
            return _round(result, self._dtype)
        return result

    def _inputs(self, inputs: Tensor) -> Tensor:
        kind, _, block = (self._precision.activations or "").partition("/")
        if kind == "INT8":
            return _round_to_integers(inputs, 8, int(block), 32)
        return _round_to_fp8(inputs) if kind else inputs

    def _weight(self, weight: Tensor) -> Tensor:
        if (algorithm := self._precision.quantization) is None:
            if self._inexact_weights:
                return _round(weight * _OFF_GRID, self._dtype).div_(_OFF_GRID)
            return weight
        if "FP8" in algorithm:
            return _round_to_fp8(weight)
        if gguf_type := GGUF_TYPE.match(algorithm):
            return _round_to_integers(weight, max(2, int(gguf_type[1])), 32)
        is_grouped = any(word in algorithm for word in ("AWQ", "GPTQ", "FP4"))
        return _round_to_integers(weight, 4 if "4" in algorithm else 8, *[128] * is_grouped)

    def _cached(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if self._precision.kv_cache == "FP8":  # the attention kernel then works in FP8 as well
            return tuple(map(_round_to_fp8, (query, key, value)))
        # A layer has one scale, from the largest output of its projection during calibration.
        step = max(each.abs().max() for each in (query, key, value)).clamp(min=1e-12) / 127
        return query, (key / step).round() * step, (value / step).round() * step


def _are_activations(args: tuple[Any, ...]) -> bool:
    """Leaves out a norm's variance and RoPE's angles, which engines also keep in float32."""
    if len(args) != 2 or not all(isinstance(arg, Tensor) and arg.ndim for arg in args):
        return False
    return bool(args[0].is_floating_point() and args[0].shape[-1] == args[1].shape[-1] > 1)


def _round(values: Tensor, dtype: torch.dtype) -> Tensor:
    """An overflow is the engine's to show; it must not widen the limits."""
    rounded = values.to(dtype).to(values.dtype)
    if dtype != torch.float16 or (rounded.is_cpu and rounded.sum().isfinite()):
        return rounded  # on a GPU, asking would stall it
    return torch.where(rounded.isinf(), values, rounded)


def _round_to_fp8(values: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp((mantissa * 16).round() / 16, exponent)


def _round_to_integers(values: Tensor, bits: int, *block_sizes: int) -> Tensor:
    """Round with a scale for each block: of the first size that fits a row, or else the row."""
    width = values.shape[-1]
    blocks = values.reshape(-1, next((size for size in block_sizes if width % size == 0), width))
    step = blocks.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    rounded: Tensor = (blocks / step).round() * step
    return rounded.view_as(values)
