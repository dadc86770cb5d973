"""Local files: locks that die with their process, clones, and disk errors in plain words."""

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from enginesmith.errors import InputError, StageError
from enginesmith.hashing import FileDigest, FileHasher
from enginesmith.store.backend import BLOCK_BYTES, AccessError

_FICLONE = 0x40049409
_FULL = (StageError, "Free some space and run again; finished work is kept.")
_DENIED = (AccessError, "Check its owner and permissions.")
_BAD_PATH = (InputError, "Check the path.")
_ADVICE = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EFBIG: _FULL,
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
    errno.EROFS: _DENIED,
    errno.ENOTDIR: _BAD_PATH,
    errno.EEXIST: _BAD_PATH,
    errno.ELOOP: _BAD_PATH,
    errno.ENAMETOOLONG: _BAD_PATH,
}


def is_full(error: OSError) -> bool:
    """Whether the error says that a disk or a quota takes no more."""
    return _ADVICE.get(error.errno or 0) is _FULL


@contextmanager
def disk_errors(place: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind, advice = _ADVICE.get(error.errno or 0, (StageError, "Check the disk and run again."))
        raise kind(f"{error.filename or place}: {error.strerror or error}. {advice}") from error


def check_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StageError(
            f"{folder} needs {show_size(needed)} more and its disk has {show_size(free)} free. "
            "Free some space and run again."
        )


def reserve(path: Path, size: int) -> None:
    """Allocate a file's blocks at once, where that is cheap; writing them then costs less."""
    # Not os.posix_fallocate, which on NFS falls back to writing every block.
    if fallocate := getattr(ctypes.CDLL(None), "fallocate64", None):
        with path.open("r+b") as file:
            fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))


def show_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


@contextmanager
def file_lock(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Yield whether the lock was got. An exclusive holder may delete the lock's file.

    The filelock package offers neither a shared `flock` nor the deleting of a held lock.
    """
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as file:
            try:
                fcntl.flock(file, mode)
            except BlockingIOError:
                break
            if _is_at(file.fileno(), path):
                yield True
                return
    yield False


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def clone(source: Path, destination: Path) -> bool:
    """Make a copy-on-write copy, where the filesystem can (XFS, Btrfs, ZFS)."""
    try:
        with source.open("rb") as old, destination.open("wb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
    except OSError:
        destination.unlink(missing_ok=True)
        return False
    return True


def copy_and_digest(source: Path, destination: Path) -> FileDigest:
    """An independent copy, and the digest of what it holds, from one read."""
    hasher = FileHasher()
    buffer = memoryview(bytearray(BLOCK_BYTES))
    cloned = clone(source, destination)
    with (destination if cloned else source).open("rb", 0) as old, destination.open("ab") as new:
        while count := old.readinto(buffer):
            hasher.update(buffer[:count])
            if not cloned:
                new.write(buffer[:count])
    return hasher.digest()


def files_under(folder: Path) -> dict[str, Path]:
    """Every file by its relative name, following links."""
    return {
        (Path(root) / name).relative_to(folder).as_posix(): Path(root) / name
        for root, _, names in os.walk(folder, followlinks=True)
        for name in sorted(names)
    }


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
