"""A server's temporary folder, and the shared-memory files that are named after it."""

import fcntl
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "enginesmith_triton_"
_SHARED_MEMORY = Path("/dev/shm")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    # Triton starts its Python models through a shell, with their paths unquoted.
    usual = tempfile.gettempdir()
    parent = Path(usual if re.fullmatch(r"[\w./-]+", usual, re.ASCII) else "/tmp")
    _sweep(parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with (folder / "unlocked").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path(lock.name).rename(folder / "lock")  # only now can a sweep see it
        try:
            yield folder
        finally:
            _remove(folder)


def _sweep(parent: Path) -> None:
    """Remove what owners that were killed left behind."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (folder / "lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(folder)


def _remove(folder: Path) -> None:
    # A Python model that crashed or was killed leaves its shared memory behind.
    for path in _SHARED_MEMORY.glob(f"{folder.name}_*"):
        path.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
