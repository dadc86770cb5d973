"""Verified reads from the store, a chunk per request, several at once."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from blake3 import blake3

from enginesmith.errors import IntegrityError, TransientError
from enginesmith.hashing import CHUNK_BYTES, FileDigest
from enginesmith.store.backend import BLOCK_BYTES, CONNECTIONS, THREADS, Backend
from enginesmith.store.disk import check_room, clone, reserve
from enginesmith.store.records import chunks_of
from enginesmith.store.threads import in_parallel, retrying
from enginesmith.store.throttle import Throttle

Progress = Callable[[int, int], None]
"""Called, from any thread, with the bytes that just arrived and the total to move."""
_Sink = Callable[[memoryview, int], None]
"""Takes a block and its offset in the file. A chunk that is read again comes from its start."""


@dataclass(frozen=True)
class Download:
    key: str
    digest: FileDigest
    path: Path


@dataclass(frozen=True)
class _Chunk:
    offset: int
    length: int
    blake3: str


def download(backend: Backend, files: Sequence[Download], progress: Progress | None = None) -> int:
    """Make each path an independent, verified copy; return the bytes moved.

    Right chunks that a path already holds are kept, which is all that resuming takes.
    """
    needed: list[tuple[Download, _Chunk]] = []
    room = 0
    for file in files:
        file.path.parent.mkdir(parents=True, exist_ok=True)
        source = backend.local_path(file.key)
        fresh = not file.path.exists() and not (source and clone(source, file.path))
        with file.path.open("ab") as opened:
            opened.truncate(file.digest.size)
        room += max(0, file.digest.size - 512 * file.path.stat().st_blocks)
        chunks = _chunks(file.digest) if fresh else _wrong_chunks(file.path, file.digest)
        needed += [(file, chunk) for chunk in chunks]
    if needed:
        check_room(files[0].path.parent, room)
    for file in files:
        if file.digest.chunks:
            reserve(file.path, file.digest.size)
    total, throttle = sum(chunk.length for _, chunk in needed), Throttle()

    def move(file: Download, chunk: _Chunk) -> None:
        with throttle.turn(), file.path.open("r+b", buffering=0) as opened:
            _read_chunk(backend, file.key, chunk, partial(_write, opened.fileno()))
        if progress:
            progress(chunk.length, total)

    # Writers of one file queue for its lock, so neighbours in the queue take different files.
    queue = sorted(needed, key=lambda job: job[1].offset)
    in_parallel(lambda job: move(*job), queue, THREADS if backend.local_path("") else CONNECTIONS)
    return total


def check_stored(backend: Backend, key: str, digest: FileDigest) -> None:
    """Read a stored file through, raising IntegrityError unless it matches."""
    in_parallel(lambda chunk: _read_chunk(backend, key, chunk, None), _chunks(digest))


def sha256_of_stored(backend: Backend, key: str, digest: FileDigest) -> str:
    """Return the SHA-256 of a stored file, from the very read that checks it against its digest."""
    checked = reading = hashlib.sha256()

    def absorb(block: memoryview, offset: int) -> None:
        nonlocal reading
        if offset % CHUNK_BYTES == 0:
            reading = checked.copy()
        reading.update(block)

    for chunk in _chunks(digest):
        _read_chunk(backend, key, chunk, absorb)
        checked = reading
    return checked.hexdigest()


def file_matches(path: Path, digest: FileDigest) -> bool:
    return path.is_file() and path.stat().st_size == digest.size and not _wrong_chunks(path, digest)


def _chunks(digest: FileDigest) -> list[_Chunk]:
    return [
        _Chunk(index * CHUNK_BYTES, min(CHUNK_BYTES, digest.size - index * CHUNK_BYTES), expected)
        for index, expected in enumerate(chunks_of(digest))
    ]


def _wrong_chunks(path: Path, digest: FileDigest) -> list[_Chunk]:
    def is_right(chunk: _Chunk) -> bool:
        hasher, left = blake3(), chunk.length
        buffer = memoryview(bytearray(min(left, BLOCK_BYTES)))
        with path.open("rb", buffering=0) as file:
            file.seek(chunk.offset)
            while left and (count := file.readinto(buffer[:left])):
                hasher.update(buffer[:count])
                left -= count
        return hasher.hexdigest() == chunk.blake3

    chunks = _chunks(digest)
    verdicts = in_parallel(is_right, chunks)
    return [chunk for chunk, right in zip(chunks, verdicts, strict=True) if not right]


def _read_chunk(backend: Backend, key: str, chunk: _Chunk, sink: _Sink | None) -> None:
    # Damage on the way passes and damage in the store does not; a second read tells which.
    if not any(_digest_chunk(backend, key, chunk, sink) == chunk.blake3 for _ in range(2)):
        raise IntegrityError(
            f"{backend.location}/{key} does not match its digest in the "
            f"{chunk.length:,} bytes from {chunk.offset:,}."
        )


def _digest_chunk(backend: Backend, key: str, chunk: _Chunk, sink: _Sink | None) -> str:
    hasher, position, end = blake3(), chunk.offset, chunk.offset + chunk.length
    while position < end:
        for attempt in retrying():
            start = position
            with attempt, closing(backend.stream(key, start, end - start)) as blocks:
                try:
                    for block in blocks:
                        hasher.update(block)
                        if sink:
                            sink(block, position)
                        position += len(block)
                except TransientError:
                    if position == start:  # otherwise, go on from where the connection was cut
                        raise
    return hasher.hexdigest()


def _write(descriptor: int, block: memoryview, offset: int) -> None:
    while block:
        count = os.pwrite(descriptor, block, offset)
        block, offset = block[count:], offset + count
