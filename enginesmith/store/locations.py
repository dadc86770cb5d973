"""From what the user wrote to a backend."""

import os
import re
from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.redaction import redact
from enginesmith.store.backend import Backend
from enginesmith.store.disk import disk_errors
from enginesmith.store.folder import FolderBackend

_URL = re.compile(r"s3://([A-Za-z0-9._-]{3,255})(?:/(.*))?")


def split_url(url: str) -> tuple[str, str]:
    """The bucket, and a prefix that is empty or ends in `/`."""
    match = _URL.fullmatch(url)
    words = [word for word in (match[2] or "").split("/") if word] if match else []
    if not match or {".", ".."} & set(words):
        raise InputError(f"{redact(url)!r} is not an S3 location. Write s3://bucket/prefix.")
    return match[1], "".join(f"{word}/" for word in words)


def open_backend(location: str | None, *, only_reads: bool = False) -> Backend:
    """A folder or s3://bucket/prefix; for None, the one in the settings.

    `only_reads` says that nothing will be written, which may let a bucket open sooner.
    """
    # Read directly, so that fetch works for a container's user that has no home folder.
    if location is None and not (location := os.environ.get("ENGINESMITH_STORE")):
        from enginesmith.settings import load_settings

        location = load_settings().store_location
    if location.startswith("s3://"):
        from enginesmith.store.bucket import BucketBackend

        return BucketBackend(*split_url(location), only_reads=only_reads)
    if not location.strip() or re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", location):
        raise InputError(
            f"{redact(location)!r} is not a store. Name a folder or s3://bucket/prefix; "
            "the address of an S3 server goes in AWS_ENDPOINT_URL."
        )
    with disk_errors(location):
        root = Path(location).expanduser().resolve()
        if root.exists() and not root.is_dir():
            raise InputError(f"The store {root} is a file. Name a folder or s3://bucket/prefix.")
    return FolderBackend(root)
