"""Writes the rank files of one pipeline stage.

The TP ranks of a stage have the same tensor names and shapes, so their files share one layout.
A job writes the same 32 MiB chunk of all of them. It reads each source row once, however many
ranks get a piece of it, and it sees a chunk's bytes in order, so it can hash them as it goes.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from blake3 import blake3

from enginesmith.checkpoint.layout import Part, stacked_shape
from enginesmith.checkpoint.source import SourceWeights
from enginesmith.hashing import CHUNK_BYTES
from enginesmith.model.arrays import as_bytes
from enginesmith.model.safetensors_file import make_header
from enginesmith.values import DTYPE_BYTES, Dtype

# Small enough to stay in the CPU's cache, large enough that threads seldom wait for the GIL.
BLOCK_BYTES = 2 << 20


class StageWriter:
    def __init__(
        self, paths: list[Path], tensors: dict[str, list[Part]], source: SourceWeights, dtype: Dtype
    ) -> None:
        self.paths = paths
        self._source = source
        self._dtype = dtype
        self._header = make_header({n: stacked_shape(p) for n, p in tensors.items()}, dtype)
        self._placed: list[tuple[Part, int, int]] = []
        self.file_size = len(self._header)
        for parts in tensors.values():
            for part in parts:
                end = self.file_size + part.rows * part.columns * DTYPE_BYTES[dtype]
                self._placed.append((part, self.file_size, end))
                self.file_size = end

    @property
    def chunk_starts(self) -> range:
        return range(0, self.file_size, CHUNK_BYTES)

    def create_files(self) -> None:
        for path in self.paths:
            with path.open("xb") as file:
                _reserve(file.fileno(), self.file_size)

    def write_chunk(self, start: int, hashed: bool) -> list[str]:
        """Returns each rank's digest of the chunk, if `hashed`. Safe to call from many threads."""
        hashers = [blake3() for _ in self.paths] if hashed else []
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("r+b")) for path in self.paths]
            for file in files:
                file.seek(start)
            for rank, data in self._pieces(start, start + CHUNK_BYTES):
                if hashed:
                    hashers[rank].update(data)
                files[rank].write(data)
        return [hasher.hexdigest() for hasher in hashers]

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
        """Bytes `start` to `stop` of every rank's file, each rank's in order."""
        for rank in range(len(self.paths)):
            yield rank, memoryview(self._header)[start:stop]
        for part, begin, end in self._placed:
            if begin < stop and start < end:
                yield from self._part_pieces(
                    part, max(start, begin) - begin, min(stop, end) - begin
                )

    def _part_pieces(self, part: Part, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
        row_bytes = part.columns * DTYPE_BYTES[self._dtype]
        end_row = -(-stop // row_bytes)
        step = max(1, BLOCK_BYTES // row_bytes // len({column for _, column in part.corners}))
        for row in range(start // row_bytes, end_row, step):
            end = min(row + step, end_row)
            wanted = slice(max(0, start - row * row_bytes), stop - row * row_bytes)
            loaded = None
            for rank, (top, left) in enumerate(part.corners):
                if top != loaded:
                    block = self._source.rows(part.source.name, top + row, top + end, self._dtype)
                    loaded = top
                yield rank, as_bytes(block[:, left : left + part.columns])[wanted]


def _reserve(descriptor: int, size: int) -> None:
    """Allocating a file at once saves a fifth of the time on ext4. Failing to is harmless.

    Not os.posix_fallocate: where a filesystem cannot do it, glibc writes to every block instead.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
