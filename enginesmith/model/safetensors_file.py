"""The header of a safetensors file. The library hides the offsets that streaming needs."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from enginesmith.model.stored import MAX_HEADER_BYTES, DamagedFileError, StoredTensor, sizes

# Each code's PyTorch name and bytes per item.
_DTYPES = {
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
    "I32": ("int32", 4),
}
_CODES = {name: (code, width) for code, (name, width) in _DTYPES.items()}


def read_header(path: Path) -> dict[str, StoredTensor]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise DamagedFileError(
                f"its header would be {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
            )
        start = 8 + length
        if start > file_size:
            raise DamagedFileError("it is truncated inside its header")
        text = file.read(length)
    tensors, ranges = {}, []
    try:
        for name, entry in json.loads(text, object_pairs_hook=_without_repeats).items():
            if name == "__metadata__":
                continue
            begin, end = sizes(entry["data_offsets"])
            dtype, width = _DTYPES.get(entry["dtype"], (entry["dtype"].lower(), None))
            tensor = StoredTensor(path, dtype, sizes(entry["shape"]), start + begin)
            if end < begin or (width and tensor.span * width != end - begin):
                raise DamagedFileError(f"the shape of {name!r} does not match its bytes")
            tensors[name] = tensor
            ranges.append((start + begin, start + end))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise DamagedFileError("it has no safetensors header") from None
    position = start
    for begin, end in sorted(ranges):
        if begin != position:
            raise DamagedFileError("its tensors overlap or leave a gap")
        position = end
    if position != file_size:
        state = "truncated" if file_size < position else "too long"
        raise DamagedFileError(f"it is {state}: {file_size:,} bytes, of {position:,} expected")
    return tensors


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise DamagedFileError("its header gives a name twice")
    return entries


def make_header(shapes: Mapping[str, tuple[int, ...]], dtype: str) -> bytes:
    """What precedes these tensors' bytes, in this order."""
    code, width = _CODES[dtype]
    entries, position = {}, 0
    for name, shape in shapes.items():
        end = position + math.prod(shape) * width
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [position, end]}
        position = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 4096)  # page-aligned tensors are faster to write and to map
    return len(text).to_bytes(8, "little") + text
