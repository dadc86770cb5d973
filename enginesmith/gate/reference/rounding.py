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

from enginesmith.gate.reference.scores import Precision

_ALWAYS = {"linear", "embedding", "scaled_dot_product_attention", "silu", "gelu", "layer_norm"}
_ELEMENTWISE = {"add", "mul", "__add__", "__mul__"}
# Not a power of two, so that a weight which the dtype holds exactly is still rounded.
_OFF_GRID = 1.37


class Rounding(TorchFunctionMode):
    def __init__(self, precision: Precision, inexact_weights: bool) -> None:
        super().__init__()
        self._dtype = getattr(torch, precision.dtype)
        self._algorithm = precision.quantization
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
            args = (*self._operands(args[0], args[1]), *args[2:])
        result = func(*args, **(kwargs or {}))
        if name in _ALWAYS or (name in _ELEMENTWISE and _are_activations(args)):
            return _round(result, self._dtype)
        return result

    def _operands(self, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if self._algorithm is None:
            if self._inexact_weights:
                weight = _round(weight * _OFF_GRID, self._dtype).div_(_OFF_GRID)
            return inputs, weight
        if "A16" not in self._algorithm:  # activations or the KV cache have 8 bits
            inputs = _round_to_fp8(inputs)
        if "FP8" in self._algorithm:
            return inputs, _round_to_fp8(weight)
        bits = 4 if "4" in self._algorithm else 8
        grouped = any(word in self._algorithm for word in ("AWQ", "GPTQ", "FP4"))
        group = 128 if grouped and weight.shape[1] % 128 == 0 else weight.shape[1]
        return inputs, _round_to_integers(weight.reshape(-1, group), bits).view_as(weight)


def _are_activations(args: tuple[Any, ...]) -> bool:
    """Leaves out a norm's variance and RoPE's angles, which engines also keep in float32."""
    if len(args) != 2 or not all(isinstance(arg, Tensor) and arg.ndim for arg in args):
        return False
    return bool(args[0].is_floating_point() and args[0].shape[-1] == args[1].shape[-1] > 1)


def _round(values: Tensor, dtype: torch.dtype) -> Tensor:
    """An overflow is the engine's to show; it must not widen the limits."""
    rounded = values.to(dtype).to(values.dtype)
    return torch.where(rounded.isinf(), values, rounded) if dtype == torch.float16 else rounded


def _round_to_fp8(values: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp((mantissa * 16).round() / 16, exponent)


def _round_to_integers(rows: Tensor, bits: int) -> Tensor:
    step = rows.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    rounded: Tensor = (rows / step).round() * step
    return rounded
