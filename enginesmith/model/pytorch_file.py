"""Finds the tensors in a file written by `torch.save`, without torch and without running it.

`torch.load` cannot stream a tensor, and holds all of a file from before PyTorch 1.6 in memory.
Here the pickle can name only the few things in `_Unpickler.find_class`, which merely take notes.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from enginesmith.model.stored import MAX_HEADER_BYTES, DamagedFileError, StoredTensor, sizes

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "BFloat16Storage": ("bfloat16", 2),
    "HalfStorage": ("float16", 2),
    "FloatStorage": ("float32", 4),
    "DoubleStorage": ("float64", 8),
    "BoolStorage": ("bool", 1),
    "ByteStorage": ("uint8", 1),
    "CharStorage": ("int8", 1),
    "ShortStorage": ("int16", 2),
    "IntStorage": ("int32", 4),
    "LongStorage": ("int64", 8),
}


class _Storage(NamedTuple):
    key: str
    dtype: str
    width: int


@dataclass(frozen=True)
class _View:
    storage: _Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: io.BytesIO) -> None:
        super().__init__(data)
        self.widths: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, first, shape, strides, *_: _View(
                    storage, sizes([first])[0], sizes(shape), sizes(strides)
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        raise DamagedFileError(
            f"it holds more than plain tensors: loading it would run {f'{module}.{name}'!r}, "
            "and pickled code is never run"
        )

    def persistent_load(self, saved_id: Any) -> _Storage:
        _, kind, key, _, _, *view = saved_id
        if kind not in _STORAGES.values() or any(view):
            raise DamagedFileError("it holds an unknown kind of storage")
        self.widths[key] = kind[1]
        return _Storage(key, *kind)


def _unpickle(data: io.BytesIO) -> tuple[Any, dict[str, int]]:
    """The next pickle in `data`, and the bytes per item of each storage that it names."""
    start = data.tell()
    for count, (operation, argument, _) in enumerate(pickletools.genops(data)):
        # The unpickler allocates a table as long as the highest index that it is given.
        if operation.name.endswith("PUT") and int(argument or 0) > count:
            raise DamagedFileError("its pickle is malformed")
    end = data.tell()
    unpickler = _Unpickler(io.BytesIO(data.getbuffer()[start:end]))
    return unpickler.load(), unpickler.widths


Extents = dict[str, tuple[int, int]]
"""The offset and length of each storage, in bytes."""


def _read_zip(file: BinaryIO) -> tuple[Any, Extents]:
    extents = {}
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise DamagedFileError("it was compressed after torch.save wrote it")
        if entries["data.pkl"].file_size > MAX_HEADER_BYTES:
            raise DamagedFileError(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(8) != b"little":
            raise DamagedFileError("it is big-endian")
        state, widths = _unpickle(io.BytesIO(archive.read(entries["data.pkl"])))
    for key in widths:
        entry = entries[f"data/{key}"]
        file.seek(entry.header_offset)
        signature, name_length, extra_length = struct.unpack("<4s22xHH", file.read(30))
        if signature != b"PK\x03\x04":
            raise DamagedFileError("its archive is broken")
        extents[key] = (file.tell() + name_length + extra_length, entry.file_size)
    return state, extents


def _read_legacy(file: BinaryIO) -> tuple[Any, Extents]:
    data = io.BytesIO(file.read(MAX_HEADER_BYTES))
    if _unpickle(data)[0] != _LEGACY_MAGIC:
        raise DamagedFileError("torch.save did not write it")
    _version, (system, _), (state, widths), (keys, _) = (_unpickle(data) for _ in range(4))
    if not system["little_endian"]:
        raise DamagedFileError("it is big-endian")
    extents, position = {}, data.tell()
    for key in keys:
        file.seek(position)
        length = struct.unpack("<Q", file.read(8))[0] * widths[key]
        extents[key] = (position + 8, length)
        position += 8 + length
    return state, extents


def read_header(path: Path) -> dict[str, StoredTensor]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        read = _read_zip if file.read(2) == b"PK" else _read_legacy
        file.seek(0)
        try:
            state, extents = read(file)
            if any(start + length > file_size for start, length in extents.values()):
                raise DamagedFileError("it is truncated")
            return {name: _locate(path, name, view, extents) for name, view in state.items()}
        except DamagedFileError:
            raise
        except Exception as error:  # a broken pickle can raise nearly anything
            raise DamagedFileError("it is truncated, or torch.save did not write it") from error


def _locate(path: Path, name: object, view: object, extents: Extents) -> StoredTensor:
    if not isinstance(name, str) or not isinstance(view, _View):
        raise DamagedFileError("it holds something other than tensors by name")
    start, length = extents[view.storage.key]
    row_major = all(
        size == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )
    offset = start + view.first * view.storage.width
    strides = None if row_major else view.strides
    tensor = StoredTensor(path, view.storage.dtype, view.shape, offset, strides)
    if (view.first + tensor.span) * view.storage.width > length:
        raise DamagedFileError(f"{name!r} reaches past its data")
    return tensor
