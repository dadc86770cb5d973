"""A store in a folder, local or on a shared filesystem with working `flock`."""

import hashlib
import os
import tempfile
import time
import uuid
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from enginesmith.errors import TransientError
from enginesmith.files import link_or_copy
from enginesmith.hashing import FileDigest, digest_file
from enginesmith.store import layout
from enginesmith.store.backend import (
    ABANDONED_SECONDS,
    BLOCK_BYTES,
    Backend,
    Blob,
    ConflictError,
    Entry,
    MissingError,
    StoreFullError,
)
from enginesmith.store.disk import disk_errors, files_under, is_full

_LOCK_SECONDS = 60


class FolderBackend(Backend):
    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._root = root
        self._incoming = root / ".incoming"
        self._offset: float | None = None

    def local_path(self, key: str) -> Path:
        return self._root / key

    def read(self, key: str) -> Blob | None:
        path = self.local_path(key)
        with disk_errors(path), suppress(FileNotFoundError), path.open("rb") as file:
            data = file.read()
            return Blob(data, _version(data), os.fstat(file.fileno()).st_mtime)
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            self._place(staged, key)

    def swap(self, key: str, data: bytes, version: str | None) -> str:
        with self._staged(key, data) as staged, self._locked(key):
            current = self.read(key)
            if (current and current.version) != version:
                raise ConflictError(key)
            self._place(staged, key)
        return _version(data)

    def entries(self, prefix: str) -> list[Entry]:
        found = []
        with disk_errors(self._root):
            with suppress(FileNotFoundError):
                os.scandir(self.local_path(prefix)).close()  # unreadable must not look empty
            for name, path in files_under(self.local_path(prefix)).items():
                with suppress(FileNotFoundError):
                    stat = path.stat()
                    stamp = str(stat.st_mtime_ns)
                    found.append(Entry(prefix + name, stat.st_size, stat.st_mtime, stamp))
        return found

    def folders(self, prefix: str) -> list[str]:
        with disk_errors(self._root), suppress(FileNotFoundError):
            return sorted(path.name for path in self.local_path(prefix).iterdir() if path.is_dir())
        return []

    def delete(self, keys: Iterable[str]) -> None:
        with disk_errors(self._root):
            for key in keys:
                self.local_path(key).unlink(missing_ok=True)
                if prefix := layout.part_holding(key):
                    with suppress(OSError):  # stops at the first folder that still holds a file
                        for parent in Path(key.removeprefix(prefix)).parents:
                            (self.local_path(prefix) / parent).rmdir()

    def stream(self, key: str, offset: int, length: int) -> Generator[memoryview, None, None]:
        path = self.local_path(key)
        buffer = memoryview(bytearray(min(length, BLOCK_BYTES)))
        with disk_errors(path):
            if not path.is_file():
                raise MissingError(f"{path} is missing.")
            with path.open("rb", buffering=0) as file:
                file.seek(offset)
                while length:
                    if not (count := file.readinto(buffer[:length])):
                        raise MissingError(f"{path} is cut short.")
                    length -= count
                    yield buffer[:count]

    def upload(
        self, prefix: str, files: Mapping[str, Path], expected: Mapping[str, FileDigest]
    ) -> dict[str, FileDigest]:
        for name, path in files.items():
            self._link(path, prefix + name)
        return {name: expected.get(name) or digest_file(path) for name, path in files.items()}

    def copy(self, source: str, destination: str, size: int) -> None:
        self._link(self.local_path(source), destination)

    def drop_abandoned_uploads(self) -> None:
        for path in self._incoming.glob("[0-9a-f]" * 32):
            with suppress(FileNotFoundError):
                if self.now() - path.stat().st_ctime > ABANDONED_SECONDS:
                    path.unlink()

    def clock_offset(self) -> float:
        if self._offset is None:
            # On a shared filesystem the server stamps files, by its own clock.
            with suppress(OSError), tempfile.TemporaryFile(dir=self._incoming) as probe:
                self._offset = os.fstat(probe.fileno()).st_mtime - time.time()
        return self._offset or 0

    @contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        from filelock import FileLock, Timeout  # slow to import, and fetch never writes

        lock = self._root / ".locks" / _version(key.encode())[:2]
        try:
            # Colleagues who share the store share its locks.
            with FileLock(lock, mode=0o666).acquire(_LOCK_SECONDS, poll_interval=0.005):
                yield
        except Timeout:
            raise TransientError(
                f"A stalled process has held {lock} for a minute. Run again."
            ) from None

    def _link(self, source: Path, key: str) -> None:
        with self._temporary() as staged:
            link_or_copy(source, staged)
            with suppress(PermissionError):  # a link to a colleague's stored file is already so
                staged.chmod(staged.stat().st_mode & 0o555)
            with staged.open("rb") as file:
                os.fsync(file)
            self._place(staged, key)

    @contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        with self._temporary() as staged:
            with staged.open("wb") as file:
                file.write(data)
                file.flush()
                # Leases and pins mean nothing after a power cut, and must not wait for the disk.
                if not key.startswith((layout.LEASES, layout.PINS)):
                    os.fsync(file)
            yield staged

    @contextmanager
    def _temporary(self) -> Iterator[Path]:
        with disk_errors(self._root):
            path = self._incoming / uuid.uuid4().hex
            try:
                self._incoming.mkdir(parents=True, exist_ok=True)
                yield path
            except OSError as error:
                if not is_full(error):
                    raise
                # Not the error's own file name, which for a failed copy is the source's.
                raise StoreFullError(
                    f"The store {self._root} is full: {error.strerror}. {StoreFullError.ADVICE}"
                ) from None
            finally:
                with suppress(OSError):
                    path.unlink()

    def _place(self, staged: Path, key: str) -> None:
        path = self.local_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(path)


def _version(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
