"""SHA-256 of local files, remembered for as long as they are unchanged."""

import contextlib
import hashlib
import logging
import os
import time
from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.files import write_atomically
from enginesmith.settings import load_settings

log = logging.getLogger(__name__)

# File times advance in ticks, so a write just after this one could leave them as they are.
_SETTLE_SECONDS = 0.02
_ANNOUNCED_BYTES = 256 << 20


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def remembered_sha256(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        stamp, digest = _memo(path).read_text().split()
        if stamp == stamp_of(path.stat()) and len(digest) == 64:
            return digest
    return None


def sha256_of(path: Path) -> str:
    if digest := remembered_sha256(path):
        return digest
    try:
        status = path.stat()
        if status.st_size > _ANNOUNCED_BYTES:
            log.info("Hashing %s (%.1f GB)", path.name, status.st_size / 1e9)
        if time.time() - status.st_ctime < _SETTLE_SECONDS:
            time.sleep(_SETTLE_SECONDS)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    write_atomically(_memo(path), f"{stamp_of(status)} {digest}".encode())
    return digest


def _memo(path: Path) -> Path:
    return load_settings().home / "hashes" / hashlib.sha256(bytes(path.resolve())).hexdigest()
