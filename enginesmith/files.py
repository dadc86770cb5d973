"""Reading files as people save them, and writing so that nothing is left half-done."""

import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from enginesmith.errors import InputError

MAX_CONFIG_BYTES = 16 << 20
LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> bytes:
    """The content of a user's file, or an error that says why it cannot be had."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes:,} bytes. Check the path.")
    if data.startswith(LFS_POINTER):
        raise InputError(f"{path} is a git-lfs pointer, not the file. Run `git lfs pull`.")
    return data


def read_text(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    """A user's text file, in UTF-8, UTF-16 or UTF-32, with its line endings made plain."""
    data = read_bytes(path, max_bytes)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """A user's JSON file that holds one object."""
    try:
        value = json.loads(read_bytes(path, max_bytes))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Repair or replace it.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_name(path)
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2).encode() + b"\n")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill; it appears at `path`, which must be absent or empty, on success."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty folder. Choose a new one.")
    partial = _partial_name(path)
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose another.") from None
    try:
        yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def link_or_copy(source: Path, destination: Path) -> None:
    """Only for files that neither side will ever edit: a hard link shares later changes."""
    try:
        os.link(source.resolve(), destination)
    except OSError:
        shutil.copyfile(source, destination)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")
