"""Fetch: choose a release, verify every byte of it, and make it appear whole."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from enginesmith.errors import InputError, IntegrityError, TransientError
from enginesmith.fetching.destination import Destination
from enginesmith.fetching.staging import finish, stage_files
from enginesmith.fetching.targets import Machine, check_loads, choose
from enginesmith.machine import BackendName
from enginesmith.registry import Manifest
from enginesmith.registry.reader import Reader
from enginesmith.registry.references import ReleaseReference, short
from enginesmith.registry.signing.signatures import (
    KeySource,
    Signature,
    SignatureError,
    choose_signature,
    stored_signature,
    trusted_keys,
)
from enginesmith.store.disk import disk_errors, remove
from enginesmith.store.locations import open_backend
from enginesmith.store.transfer import Progress

if TYPE_CHECKING:
    from enginesmith.registry.signing.keys import PublicKey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetched:
    path: Path
    manifest: Manifest
    bytes_moved: int
    changed: bool
    """False when DEST already held exactly this."""
    stale: bool = False
    """The store was out of reach, and this is the verified copy that DEST had."""
    signed_by: str | None = None
    """The fingerprint of the trusted key that signed it. None if no key was given."""

    def __fspath__(self) -> str:
        return str(self.path)


def fetch(
    release: str,
    dest: str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    variant: str | None = None,
    gpu: str | None = None,
    gpus: int | None = None,
    toolchain_version: str | None = None,
    backend: BackendName | None = None,
    serving_path: str | os.PathLike[str] | None = None,
    allow_stale: bool = False,
    public_key: KeySource | Sequence[KeySource] | None = None,
    progress: Progress | None = None,
) -> Fetched:
    """Make `dest` a verified copy of NAME, NAME@CHANNEL or NAME@RELEASE. Only reads the store.

    Without `variant`, it takes the first in the recipe's order that the machine can run. `gpu`,
    `gpus`, `toolchain_version` and `serving_path` describe that machine, if it is not this one.
    `backend` chooses between an engine, which is preferred, and a release without one.
    With `public_key`, or else ENGINESMITH_PUBLIC_KEY, one of those keys must have signed it.
    Raises a subclass of `enginesmith.errors.EnginesmithError`, leaving `dest` as it was.
    """
    reference = ReleaseReference.parse(release, variant)
    if not os.fspath(dest):
        raise InputError("DEST is empty. Name the folder to fetch into.")
    if serving_path is not None and not Path(serving_path).is_absolute():
        raise InputError(f"The serving path {os.fspath(serving_path)!r} must start with /.")
    if backend not in (None, *get_args(BackendName)):
        raise InputError(f"The backend is {backend!r}. Use tensorrt or pytorch.")
    keys = trusted_keys(public_key)
    here = Machine.detect(gpu, toolchain_version, backend, gpus)
    with disk_errors(os.fspath(dest)):
        destination = Destination(Path(dest))
        destination.check()
        served_at = Path(serving_path or destination.path)
        registry = Reader(
            open_backend(None if store is None else os.fspath(store), only_reads=True)
        )
        try:
            if allow_stale and (root := registry.backend.local_path("")) and not root.exists():
                raise TransientError(f"The store {root} is not there.")
            return _fetch(registry, reference, here, keys, destination, served_at, progress)
        except TransientError as error:
            if not allow_stale:
                raise
            return _keep_stale(reference, here, keys, destination, served_at, error)


def _resolve(
    registry: Reader, reference: ReleaseReference, here: Machine, keys: Sequence["PublicKey"]
) -> tuple[Manifest, Signature, list[str]]:
    """Return the release to fetch, its signature, and what the user should know about it."""
    catalog = registry.existing_catalog(reference.name)
    release = choose(reference, catalog.candidates(reference), here)
    registry.check_not_revoked(catalog, release)
    manifest = registry.manifest(reference.name, release.id)
    signature = stored_signature(registry.backend, manifest, keys)
    if manifest.variant != release.variant:  # the catalog is not signed
        raise IntegrityError(
            f"The catalog lists {manifest.name}@{short(manifest.id)} as another variant than it is."
        )
    check_loads(manifest, here)
    warnings = []
    if wrong := catalog.failure(release.id):
        warnings.append(f"was judged wrong after it was published: {wrong.failure}")
    if catalog.is_replaced(reference.selector, release):
        warnings.append("gets no more updates, because the variants of its recipe have changed.")
    return manifest, signature, warnings


def _fetch(
    registry: Reader,
    reference: ReleaseReference,
    here: Machine,
    keys: Sequence["PublicKey"],
    dest: Destination,
    served_at: Path,
    progress: Progress | None,
) -> Fetched:
    before = dest.receipt()
    resolved = _resolve(registry, reference, here, keys)  # refuse before anything is written
    with dest.locked() as waited:
        if waited or dest.receipt() != before:  # the channel may have moved since
            resolved = _resolve(registry, reference, here, keys)
        manifest, signature, warnings = resolved
        for warning in warnings:
            log.warning("warning: %s@%s %s", manifest.name, short(manifest.id), warning)
        try:
            moved = stage_files(manifest, dest, registry.backend, progress)
        except IntegrityError as error:
            raise IntegrityError(
                f"{error} {dest.path} is unchanged. To mend the release, its publisher runs "
                f"`enginesmith verify {manifest.name}` and builds it again."
            ) from None
        changed = finish(manifest, signature.bundle, dest, reference.selector, served_at)
        remove(dest.downloads)
    return Fetched(dest.path, manifest, moved, changed, signed_by=signature.signed_by)


def _keep_stale(
    reference: ReleaseReference,
    here: Machine,
    keys: Sequence["PublicKey"],
    dest: Destination,
    served_at: Path,
    outage: TransientError,
) -> Fetched:
    def copy_in_dest() -> Manifest:
        manifest, receipt = dest.manifest(), dest.receipt()
        if (
            manifest
            and receipt
            and (receipt.release, manifest.name) == (manifest.id, reference.name)
        ):
            by_id = reference.is_release and manifest.id.startswith(reference.selector)
            is_meant = by_id or receipt.selector == reference.selector
            if is_meant and reference.variant in (None, manifest.variant):
                return manifest
        raise TransientError(f"{outage} {dest.path} holds no earlier copy of {reference} to keep.")

    copy_in_dest()
    with dest.locked():
        manifest = copy_in_dest()
        try:
            signature = choose_signature(manifest, dest.signatures(), keys)
        except SignatureError as error:
            raise SignatureError(f"{outage} The earlier copy cannot be kept: {error}") from None
        check_loads(manifest, here)
        try:
            stage_files(manifest, dest, None, None)
        except IntegrityError as error:
            raise TransientError(f"{outage} The earlier copy cannot be kept: {error}") from None
        changed = finish(manifest, signature.bundle, dest, reference.selector, served_at)
    log.warning("%s Keeping %s@%s, verified.", outage, manifest.name, short(manifest.id))
    return Fetched(dest.path, manifest, 0, changed, stale=True, signed_by=signature.signed_by)
