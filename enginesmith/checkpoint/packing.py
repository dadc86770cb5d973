"""Unpacks one rank's share of a quantized matrix, in each layout that TensorRT-LLM stores."""

from collections.abc import Callable, Mapping
from functools import partial

import ml_dtypes
import numpy as np

from enginesmith.checkpoint.quantize import round_rows
from enginesmith.model.arrays import Array

Stored = Mapping[str, Array]
"""One module's tensors by the last part of their names, such as `weight`."""
Unpack = Callable[[Stored], tuple[Array, Array]]
"""Returns [outputs, inputs] in float32, and the distance between the values that each can take."""

_TILE = 64  # inputs that a kernel reads at once


def unpack_plain(bits: int, stored: Stored) -> tuple[Array, Array]:
    """Unpack the torch toolchain's layout."""
    scales = stored["per_channel_scale"]
    integers = _row_pairs(stored["weight"])[: len(scales)] if bits == 4 else stored["weight"]
    return _scaled(integers, scales[:, None])


def unpack_for_kernels(bits: int, interleaved: bool, stored: Stored) -> tuple[Array, Array]:
    """Undo `preprocess_weights_for_mixed_gemm`, from TensorRT-LLM's cutlass_preprocessors.cpp.

    Outputs are interleaved for every GPU but Hopper.
    """
    if stored["weight"].dtype != np.int8:  # from ModelOpt: trtllm-build rounds it when it loads
        integers, scales = round_rows(stored["weight"], bits)
        return _scaled(integers, scales.astype(stored["weight"].dtype)[:, None])
    scales, raw = stored["per_channel_scale"], stored["weight"].view(np.uint8)
    outputs, inputs = len(scales), len(raw)
    values = np.stack([raw & 15, raw >> 4], axis=-1) if bits == 4 else raw
    # Each 32-bit word holds its even elements first, and then its odd ones.
    values = values.reshape(-1, 2, 16 // bits).swapaxes(1, 2)
    if interleaved:
        values = values.reshape(-1, inputs // _TILE, 16 // bits, _TILE).swapaxes(1, 2)
    # Inputs go in pairs to each of four threads in turn: 0 1 8 9 2 3 10 11 ... at 8 bits.
    values = values.reshape(-1, 4, 16 // bits, 2).swapaxes(1, 2).reshape(outputs, inputs)
    return _scaled(values.astype(np.int16) - 2 ** (bits - 1), scales[:, None])


def unpack_awq(stored: Stored) -> tuple[Array, Array]:
    """Unpack ModelOpt's INT4 AWQ. The factors that it applies to the inputs are folded in."""
    integers, scales = _row_pairs(stored["weight"]), stored["weights_scaling_factor"]
    steps = np.repeat(scales.astype(np.float32), integers.shape[1] // scales.shape[1], axis=1)
    return _scaled(integers, steps * stored["prequant_scaling_factor"].astype(np.float32).ravel())


def unpack_fp8(stored: Stored) -> tuple[Array, Array]:
    """Unpack ModelOpt's FP8, which has one scale for a matrix and may be stored as int8."""
    (scale,) = stored["weights_scaling_factor"].astype(np.float32).ravel()
    every = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    steps = 2 ** np.floor(np.log2(np.maximum(np.abs(every), 2**-6))) / 8
    codes = stored["weight"].view(np.uint8)
    return (every * scale)[codes], (steps * scale)[codes]


LAYOUTS: dict[str, tuple[Unpack, ...]] = {
    "W8A16": (partial(unpack_for_kernels, 8, True), partial(unpack_for_kernels, 8, False)),
    "W4A16": (partial(unpack_for_kernels, 4, True), partial(unpack_for_kernels, 4, False)),
    "W4A16_AWQ": (unpack_awq,),
    "FP8": (unpack_fp8,),
}
"""For each `quant_algo`, how it may be stored. A checkpoint does not say which GPU it is for."""


def _row_pairs(packed: Array) -> Array:
    signed = packed.view(np.int8)
    return np.stack([(signed << 4) >> 4, signed >> 4], axis=1).reshape(-1, packed.shape[1])


def _scaled(integers: Array, steps: Array) -> tuple[Array, Array]:
    wide = steps.astype(np.float32)
    return integers * wide, np.broadcast_to(wide, integers.shape)
