"""Reads stored tensors, a few rows at a time, and casts them as PyTorch does."""

import math
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from enginesmith.errors import InputError
from enginesmith.model.stored import StoredTensor

Array = NDArray[Any]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype("<f2"),
    "float32": np.dtype("<f4"),
    "float64": np.dtype("<f8"),
}
_BFLOAT16, _FLOAT16, _FLOAT32 = (NUMPY_DTYPES[name] for name in ("bfloat16", "float16", "float32"))
_INFINITY_BITS = {_BFLOAT16: 0x7F80, _FLOAT16: 0x7C00}


def read_rows(tensor: StoredTensor, start: int = 0, stop: int | None = None) -> Array:
    """Rows `start` to `stop` as a matrix. A vector counts as one column."""
    dtype = NUMPY_DTYPES[tensor.dtype]
    stop = tensor.shape[0] if stop is None else stop
    columns = math.prod(tensor.shape[1:])
    try:
        if tensor.strides:
            stored = np.memmap(tensor.path, dtype, "r", tensor.offset, tensor.span)
            strides = [stride * dtype.itemsize for stride in tensor.strides]
            view = np.lib.stride_tricks.as_strided(stored, tensor.shape, strides)
            return np.array(view[start:stop], order="C").reshape(-1, columns)
        rows = np.empty((stop - start, columns), dtype)
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + start * columns * dtype.itemsize)
            count = file.readinto(as_bytes(rows))
    except OSError as error:
        raise InputError(f"Cannot read {tensor.path}: {error.strerror}. Check the file.") from None
    if count != rows.nbytes:
        raise InputError(f"{tensor.path} shrank while it was read. Try again when it is complete.")
    return rows


def is_copy(copy: StoredTensor, original: StoredTensor, step: int = 256) -> bool:
    """Whether `copy` holds the values of `original`, as nearly as its own dtype can."""
    if copy.shape != original.shape:
        return False
    for start in range(0, copy.shape[0], step):
        stop = min(start + step, copy.shape[0])
        ours, theirs = (read_rows(tensor, start, stop) for tensor in (copy, original))
        if cast(theirs, copy.dtype).tobytes() != ours.tobytes():
            return False
    return True


def as_bytes(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def cast(values: Array, dtype: str) -> Array:
    """Round once, to nearest even. What is out of range becomes infinite."""
    target = NUMPY_DTYPES[dtype]
    if values.dtype == target:
        return values
    if (values.dtype, target) == (_BFLOAT16, _FLOAT16):
        return _bfloat16_to_float16(values.ravel().view(np.uint16)).reshape(values.shape)
    if values.dtype == _FLOAT16:
        return _cast_table(_FLOAT16, target).take(values.view(np.uint16), mode="wrap")
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(_FLOAT32, copy=False).astype(target, copy=False)


def _bfloat16_to_float16(bits: Array) -> Array:
    """Within float16's normal range this only moves bits, which NumPy does with SIMD."""
    result = bits & np.uint16(0x7FFF)
    result -= 0x3880  # 2**-14; anything smaller wraps around
    unusual = np.flatnonzero(result >= 0x4780 - 0x3880)  # 2**16
    result *= 8  # three more bits of mantissa
    result += 0x0400  # 2**-14 again, as float16
    result |= bits & np.uint16(0x8000)
    halves: Array = result.view(_FLOAT16)
    halves[unusual] = _cast_table(_BFLOAT16, _FLOAT16).take(bits[unusual])
    return halves


@cache
def _cast_table(source: np.dtype[Any], target: np.dtype[Any]) -> Array:
    """Looking a 16-bit value up is several times faster than NumPy's conversion."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(source).astype(_FLOAT32).astype(target)


def is_finite(values: Array) -> bool:
    if infinity := _INFINITY_BITS.get(values.dtype):
        # Read as integers, the highest unsigned is the most negative and signed the most positive.
        highest_negative = int(values.view(np.uint16).max()) - 0x8000
        return max(highest_negative, int(values.view(np.int16).max())) < infinity
    return bool(np.isfinite(values).all())


def cast_finite(values: Array, dtype: str, name: str) -> Array:
    """Cast, and refuse a result that holds infinity or NaN."""
    result = cast(values, dtype)
    if is_finite(result):
        return result
    if not is_finite(values):
        raise InputError(
            f"{name} holds non-finite values (NaN or infinity), so the file is damaged or "
            "training diverged. Use intact weights."
        )
    largest = np.abs(values.astype(np.float64)).max()
    raise InputError(
        f"{name} holds {largest:g}, which overflows {dtype}."
        + (" Use dtype bfloat16." if dtype == "float16" else " Use intact weights.")
    )
