"""Checking a catalog against what is true: the manifests, the revocations and its own copy.

A catalog is one object that is rewritten, so it can be deleted, or replaced by an older one from a
backup. Every read therefore fills in what the catalog lacks, and every write stores the result.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from enginesmith.errors import IntegrityError
from enginesmith.registry.catalog import Catalog, Release, Revocation
from enginesmith.registry.manifest import Manifest
from enginesmith.registry.references import short
from enginesmith.store import layout
from enginesmith.store.backend import AccessError, Backend, Blob
from enginesmith.store.leases import pinned


@dataclass
class Reconciled:
    """A name's true catalog, and how the stored one fell short of it."""

    catalog: Catalog
    lacked: list[str] = field(default_factory=list)
    """What the stored catalog did not say, as phrases such as "release 3fa9c1d2e5b7"."""
    unreadable: list[str] = field(default_factory=list)
    """The keys of manifests that are neither listed nor readable."""
    copy: Catalog | None = None
    manifests: set[str] = field(default_factory=set)
    revocations: set[str] = field(default_factory=set)
    """The ids that have a file in each folder; empty for a reader who may not list."""


def reconcile(backend: Backend, stored: Catalog) -> Reconciled:
    """Add to the catalog, in place, whatever the name's other documents know and it does not."""
    name = stored.name
    found = Reconciled(stored)
    if copy := read_copy(backend, name):
        found.copy = copy
        found.lacked += stored.absorb(copy)
    with suppress(AccessError):
        found.manifests = _ids(backend, layout.manifests(name))
        found.revocations = _ids(backend, layout.revocations(name))
    listed = {release.id for release in stored.releases}
    lacked = {}
    for release_id in sorted(
        found.manifests - listed - (set(stored.collected) - found.revocations)
    ):
        try:
            manifest = read_manifest(backend, name, release_id)
        except IntegrityError:
            found.unreadable.append(layout.manifest(name, release_id))
            continue
        stored.add(Release.of(manifest, recovered_at=datetime.fromtimestamp(backend.now(), UTC)))
        lacked[release_id] = f"release {short(release_id)}"
    for release in stored.releases:
        unnoted = release.id in found.revocations and not release.revoked
        if unnoted and (revocation := read_revocation(backend, name, release.id)):
            stored.revoke(release.id, revocation)
            lacked.setdefault(release.id, f"the revocation of {short(release.id)}")
    # A run that publishes or revokes pins the manifest, writes its file, and then the catalog.
    under_way: set[str] = set()
    with suppress(AccessError):
        under_way = pinned(backend) if lacked else under_way
    found.lacked += [s for i, s in lacked.items() if layout.manifest(name, i) not in under_way]
    return found


def read_manifest(backend: Backend, name: str, release_id: str) -> Manifest:
    """The release's manifest, checked against its id."""
    key = layout.manifest(name, release_id)
    where = f"{backend.location}/{key}"
    blob = backend.read(key)
    if blob is None or hashlib.sha256(blob.data).hexdigest() != release_id:
        raise IntegrityError(f"{where} is missing or does not match the release's id.")
    manifest = Manifest.decode(blob.data, where)
    if manifest.name != name:
        raise IntegrityError(f"{where} is a release of '{manifest.name}'.")
    return manifest


def read_revocation(backend: Backend, name: str, release_id: str) -> Revocation | None:
    """The release's revocation. A file that is damaged still revokes it."""
    key = layout.revocation(name, release_id)
    if (blob := read_if_there(backend, key)) is None:
        return None
    at = datetime.fromtimestamp(blob.modified, UTC)
    unknown = Revocation(reason="the reason is lost, as its file is damaged", at=at, by="someone")
    return Revocation.salvage(blob, f"{backend.location}/{key}") or unknown


def read_copy(backend: Backend, name: str) -> Catalog | None:
    """The second copy of the name's catalog, if it is there and whole."""
    key = layout.catalog_copy(name)
    copy = Catalog.salvage(read_if_there(backend, key), f"{backend.location}/{key}")
    return copy if copy and copy.name == name else None


def read_if_there(backend: Backend, key: str) -> Blob | None:
    """Read an object that may be absent, also with a reader's credentials."""
    with suppress(AccessError):  # how S3 says "no such key" to a reader who may not list
        return backend.read(key)
    return None


def _ids(backend: Backend, prefix: str) -> set[str]:
    keys = (entry.key for entry in backend.entries(prefix) if layout.is_document(entry.key))
    return {key.removeprefix(prefix).removesuffix(".json") for key in keys}
