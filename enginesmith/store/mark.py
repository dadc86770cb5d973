"""The file that says "this is a store", and the probe that a bucket must pass to get it."""

import uuid
from contextlib import suppress

from enginesmith.errors import EnginesmithError, InputError
from enginesmith.store import layout
from enginesmith.store.backend import Backend, ConflictError
from enginesmith.store.documents import Document


class Mark(Document):
    """Lies at the top of every store that this version has written to."""

    probed: tuple[str, ...] = ()
    """The S3 addresses at which conditional writes worked. A store that is moved is probed anew."""


def mark_store(backend: Backend) -> None:
    """Mark the location as a store, unless it is a service that would lose updates."""
    mark = _read_mark(backend)
    probed = mark.probed if mark else ()
    if backend.address and backend.address not in probed:
        _probe_conditional_writes(backend)
        backend.write(layout.MARK, Mark(probed=(*probed, backend.address)).encode())
    elif mark is None:
        backend.write(layout.MARK, Mark().encode())


def check_is_store(backend: Backend) -> None:
    """Refuse a location that has neither the mark nor, as the first stores had, our documents."""
    if _read_mark(backend):
        return
    for prefix in (layout.RECORDS, layout.NAMES, layout.LEASES):
        for entry in backend.entries(prefix):
            if layout.is_document(entry.key) and Document.salvage(
                backend.read(entry.key), entry.key
            ):
                return
    raise InputError(
        f"{backend.location} is not an enginesmith store: it has no {layout.MARK}, and nothing "
        "that a build leaves. Check --store and ENGINESMITH_STORE."
    )


def _read_mark(backend: Backend) -> Mark | None:
    return Mark.salvage(backend.read(layout.MARK), f"{backend.location}/{layout.MARK}")


def _probe_conditional_writes(backend: Backend) -> None:
    key = layout.pin(uuid.uuid4().hex)  # the one place where a publisher may delete

    def swap(data: bytes, version: str | None) -> str | None:
        with suppress(ConflictError):
            return backend.swap(key, data, version)
        return None

    try:
        if not (first := swap(b"1", None)):
            fault = "refuses to create an object with If-None-Match"
        elif swap(b"2", None):
            fault = "ignores If-None-Match"
        elif not swap(b"3", first):
            fault = "refuses If-Match with an object's own ETag"
        elif swap(b"4", first):
            fault = "ignores If-Match"
        else:
            return
    finally:
        with suppress(EnginesmithError):
            backend.delete([key])
    raise InputError(
        f"{backend.location} cannot be a store: its server {fault}, so runs could not safely "
        "share it. Use a service with conditional writes, such as AWS S3, MinIO or SeaweedFS, or "
        "a shared folder."
    )
