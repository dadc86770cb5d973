"""This machine's scratch folders and local copies, kept under a size limit.

Whatever is in use holds a file lock, which the kernel drops when its process dies.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from enginesmith.files import write_atomically
from enginesmith.hashing import FileDigest
from enginesmith.store.disk import disk_errors, file_lock, remove
from enginesmith.store.transfer import file_matches

LARGE_BYTES = 1 << 20  # smaller files are simply copied and hashed again
_FORGET_SECONDS = 30 * 24 * 3600


class WorkArea:
    def __init__(self, home: Path, limit_bytes: int) -> None:
        self.root = home.resolve() / "work"
        self.copies = self.root / "copies"
        self._scratch = self.root / "scratch"
        self._digests = self.root / "digests"
        self._limit_bytes = limit_bytes
        self._bytes_since_trim = limit_bytes

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = self._scratch / uuid.uuid4().hex[:16]
        with disk_errors(self.root), file_lock(_lock_of(folder)):
            self._sweep_scratch()
            folder.mkdir()
            try:
                yield folder
            finally:
                _drop(folder)

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Keeps the copy `name` from being trimmed."""
        with disk_errors(self.root), file_lock(_lock_of(self.copies / name), shared=True):
            yield

    @contextmanager
    def claimed(self, folder: Path, *, wait: bool = False) -> Iterator[bool]:
        """Yield whether the copy is the caller's alone. If so, drop it unless the block fails."""
        with file_lock(_lock_of(folder), wait=wait) as free:
            yield free
            if free:
                _drop(folder)

    @contextmanager
    def filling(self, name: str) -> Iterator[Path]:
        """The copy `name`, for one thread at a time to check or to make. Call `using` first."""
        folder = self.copies / name
        with disk_errors(self.root), file_lock(folder.with_name(f"{name}.filling")):
            _lock_of(folder).touch()
            yield folder

    def filled(self, name: str, fill: Callable[[Path], None]) -> Path:
        """A copy that `fill` makes once. After an interruption it finds what it had written."""
        with self.using(name), self.filling(name) as folder:
            if not folder.exists():
                # Trimming measures every copy, which is too slow to do for each of many small ones.
                if self._bytes_since_trim >= self._limit_bytes // 100:
                    self.trim()
                    self._bytes_since_trim = 0
                partial_of(folder).mkdir(exist_ok=True)
                fill(partial_of(folder))
                partial_of(folder).rename(folder)
                self._bytes_since_trim += _size(folder)
            return folder

    def trim(self, incoming_bytes: int = 0) -> int:
        """Drop unused copies, least recently used first, until the rest fit; return bytes freed."""
        with disk_errors(self.root):
            self._sweep_scratch()
            for memo in self._digests.glob("*"):
                if time.time() - _modified(memo) > _FORGET_SECONDS:
                    memo.unlink(missing_ok=True)
            locks = sorted(self.copies.glob("*.lock"), key=_modified)
            folders = [lock.with_suffix("") for lock in locks]
            sizes = [_size(folder) + _size(partial_of(folder)) for folder in folders]
            excess = sum(sizes) + incoming_bytes - self._limit_bytes
            freed = 0
            for folder, size in zip(folders, sizes, strict=True):
                if freed >= excess:
                    break
                freed += size if _drop_if_unused(folder) else 0
            return freed

    def remember(self, path: Path, digest: FileDigest) -> None:
        """Note the digest of a file that belongs to the store and that nobody should edit."""
        stat = path.stat()
        if stat.st_size >= LARGE_BYTES:
            write_atomically(self._memo(stat), digest.model_dump_json().encode())

    def recall(self, path: Path) -> FileDigest | None:
        """The digest of a remembered file that has not changed, by any of its hard links."""
        with suppress(OSError, ValueError):
            memo = self._memo(path.stat())
            digest = FileDigest.model_validate_json(memo.read_bytes())
            os.utime(memo)
            return digest
        return None

    def matches(self, path: Path, digest: FileDigest) -> bool:
        if self.recall(path) == digest:
            return True
        if right := file_matches(path, digest):
            self.remember(path, digest)
        return right

    def forget(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self._memo(path.stat()).unlink()

    def owns(self, path: Path) -> bool:
        """Whether no user has a name for this file, so that the store may link to it."""
        only_here = path.resolve().is_relative_to(self.root) and path.stat().st_nlink == 1
        return only_here or self.recall(path) is not None

    def _memo(self, stat: os.stat_result) -> Path:
        # Without ctime, which every new hard link changes.
        return self._digests / f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}"

    def _sweep_scratch(self) -> None:
        for lock in self._scratch.glob("*.lock"):
            _drop_if_unused(lock.with_suffix(""))


def open_work_area() -> WorkArea:
    from enginesmith.settings import load_settings  # slow to import, and fetch has no work area

    settings = load_settings()
    return WorkArea(settings.home, int(settings.work_area_gb * 1e9))


def partial_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.partial")


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _drop_if_unused(folder: Path) -> bool:
    with file_lock(_lock_of(folder), wait=False) as unused:
        if unused:
            _drop(folder)
        return unused


def _drop(folder: Path) -> None:
    # Renamed first: a folder under its own name is always whole.
    doomed = folder.with_name(f"{folder.name}.dropped")
    remove(doomed)
    with suppress(FileNotFoundError):
        folder.rename(doomed)
    for path in (doomed, partial_of(folder), folder.with_name(f"{folder.name}.filling")):
        remove(path)
    remove(_lock_of(folder))


def _modified(path: Path) -> float:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime
    return 0


def _size(folder: Path) -> int:
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(root, name).lstat().st_size
    return total
