"""Rounds the keys and values that attention reads, as a quantized KV cache does."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from enginesmith.gate.reference.scores import Fault

_BLOCK = 32
_SMALLEST_ROTATION = 64


class QuantizedCache(TorchFunctionMode):
    """While it is entered, attention reads from the kind of cache that a fault names."""

    def __init__(self, fault: Fault) -> None:
        super().__init__()
        self._fault = fault

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            args = (args[0], *self._stored(*args[1:3]), *args[3:])
        return func(*args, **(kwargs or {}))

    def _stored(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._fault.kv_cache == "FP8":
            return _in_fp8(keys), _in_fp8(values)
        size = keys.shape[-1]
        if not self._fault.kv_rotation or size % _SMALLEST_ROTATION:
            return _in_4_bits(keys), _in_4_bits(values)
        # llama.cpp rotates a key by the largest power of two that divides its size.
        order = torch.arange(size, device=keys.device)
        if self._fault.kv_rotation == "pairs":
            order = order.view(2, -1).T.flatten()
        keys = _rotated_in_4_bits(keys[..., order], size & -size)[..., order.argsort()]
        return keys, _rotated_in_4_bits(values, _SMALLEST_ROTATION)


def _in_fp8(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _in_4_bits(values: Tensor) -> Tensor:
    """Round as GGUF's Q4_0 does: a block's largest value becomes -8 steps."""
    width = values.shape[-1]
    blocks = values.reshape(-1, width if width % _BLOCK else _BLOCK)
    step = blocks.gather(1, blocks.abs().argmax(dim=1, keepdim=True)) / -8
    return ((blocks / step).nan_to_num().round().clamp(max=7) * step).view(values.shape)


def _rotated_in_4_bits(values: Tensor, size: int) -> Tensor:
    rotation = _hadamard(size).to(values)
    return (_in_4_bits(values.reshape(-1, size) @ rotation) @ rotation).view(values.shape)


@cache
def _hadamard(size: int) -> Tensor:
    """Return Sylvester's orthonormal matrix, which is its own inverse."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, _hadamard(size // 2))
