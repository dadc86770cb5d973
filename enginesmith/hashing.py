"""Keys for stages and digests for files."""

import hashlib
import json
from pathlib import Path
from typing import Any

from blake3 import blake3

from enginesmith.values import Value

# Part of the stored format: chunks can be fetched, checked and resumed independently.
CHUNK_BYTES = 32 << 20


def canonical_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def key_of(value: Any) -> str:
    """SHA-256 of the canonical JSON of a stage's inputs."""
    return hashlib.sha256(canonical_json(value)).hexdigest()


class FileDigest(Value):
    size: int
    blake3: str
    """Of the whole file, as `b3sum` prints it, when it fits one chunk; else of `chunks` joined."""
    chunks: tuple[str, ...] = ()
    """BLAKE3 of each 32 MiB, for files longer than that."""

    @classmethod
    def from_chunks(cls, size: int, chunks: list[str]) -> "FileDigest":
        if len(chunks) == 1:
            return cls(size=size, blake3=chunks[0])
        joined = blake3("".join(chunks).encode(), derive_key_context="enginesmith chunk list")
        return cls(size=size, blake3=joined.hexdigest(), chunks=tuple(chunks))


class FileHasher:
    """Digests a file from its bytes in order, so that a writer need not read it back."""

    def __init__(self) -> None:
        self._size = 0
        self._chunks = [blake3()]

    def update(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data).cast("B")
        while view:
            room = len(self._chunks) * CHUNK_BYTES - self._size
            if room == 0:
                self._chunks.append(blake3())
                continue
            piece, view = view[:room], view[room:]
            self._chunks[-1].update(piece)
            self._size += len(piece)

    def digest(self) -> FileDigest:
        return FileDigest.from_chunks(self._size, [chunk.hexdigest() for chunk in self._chunks])


def digest_file(path: Path) -> FileDigest:
    hasher = FileHasher()
    buffer = memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
    return hasher.digest()
