"""From what the user wrote to a backend."""

import os
import re
from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.redaction import redact
from enginesmith.store.backend import Backend
from enginesmith.store.disk import disk_errors
from enginesmith.store.folder import FolderBackend


def open_backend(location: str | None) -> Backend:
    """A folder or s3://bucket/prefix; for None, the one in the settings."""
    # Read directly, so that fetch works for a container's user that has no home folder.
    if location is None and not (location := os.environ.get("ENGINESMITH_STORE")):
        from enginesmith.settings import load_settings

        location = load_settings().store_location
    if location.startswith("s3://"):
        from enginesmith.store.bucket import BucketBackend

        return BucketBackend(location)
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
