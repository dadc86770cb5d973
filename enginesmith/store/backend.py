"""The few operations that the store needs from a folder or a bucket."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from enginesmith.errors import InputError, IntegrityError, StageError
from enginesmith.hashing import FileDigest

BLOCK_BYTES = 256 << 10  # stays in the CPU's cache from reading through hashing to writing
THREADS = 8
CONNECTIONS = 16  # S3 caps each connection, so a download's speed is a multiple of this
ABANDONED_SECONDS = 24 * 3600
_CLOCK_TOLERANCE_SECONDS = 3  # S3 tells its time in whole seconds, and late by the round trip


class ConflictError(Exception):
    """Someone else wrote the object first."""


class AccessError(InputError):
    """The store refuses this user."""

    ADVICE = "Check the name, and that these credentials are granted it."


class ExpiredError(InputError):
    """The credentials have expired. Whoever issues them may have renewed them since."""


class StoreFullError(StageError):
    """The store's disk or quota takes no more."""

    ADVICE = "Free some space, with `enginesmith gc`, and run again; finished work is kept."


class MissingError(IntegrityError):
    """A stored file is not there, or is shorter than its record says."""


@dataclass(frozen=True)
class Blob:
    data: bytes
    version: str
    modified: float
    """By the store's clock."""


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    modified: float
    stamp: str
    """Changes when the object is rewritten."""


class Backend(ABC):
    """Keys are relative paths with `/`. Prefixes end in `/`. Every method is thread-safe."""

    location: str
    address: str | None = None
    """For a bucket, its location together with the server that holds it."""

    @abstractmethod
    def read(self, key: str) -> Blob | None: ...

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Replace a small object, whole or not at all."""

    @abstractmethod
    def swap(self, key: str, data: bytes, version: str | None) -> str:
        """Write if the object still has `version` (None: is absent), else raise ConflictError."""

    @abstractmethod
    def entries(self, prefix: str) -> list[Entry]:
        """Every object under the prefix."""

    @abstractmethod
    def folders(self, prefix: str) -> list[str]:
        """The names directly under the prefix."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None: ...

    @abstractmethod
    def stream(self, key: str, offset: int, length: int) -> Generator[memoryview, None, None]:
        """A range of a file, in blocks that are valid until the next one is asked for."""

    @abstractmethod
    def upload(
        self, prefix: str, files: Mapping[str, Path], expected: Mapping[str, FileDigest]
    ) -> dict[str, FileDigest]:
        """Store files that nobody will edit, reading each at most once; return their digests."""

    @abstractmethod
    def copy(self, source: str, destination: str, size: int) -> None:
        """Copy within the store, without the bytes passing through this machine."""

    @abstractmethod
    def drop_abandoned_uploads(self) -> None: ...

    @abstractmethod
    def clock_offset(self) -> float:
        """How far the store's clock is ahead of this machine's."""

    def local_path(self, key: str) -> Path | None:
        """Where the object can be opened as a file, if it can."""
        return None

    def now(self) -> float:
        """The store's time: the one clock that all machines agree on."""
        offset = self.clock_offset()
        return time.time() + (offset if abs(offset) > _CLOCK_TOLERANCE_SECONDS else 0)


def check_unchanged(path: Path, found: FileDigest, expected: FileDigest | None) -> None:
    if expected and found != expected:
        raise StageError(f"{path} changed after it was hashed. Run again once it is left alone.")
