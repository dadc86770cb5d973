"""Garbage collection: mark, wait, say what is about to go, look again, and only then delete."""

import logging
import time
from functools import partial

from enginesmith.errors import StageError, TransientError
from enginesmith.registry.catalog import Catalog
from enginesmith.registry.garbage import Garbage, Retention, Survey
from enginesmith.registry.registry import Registry
from enginesmith.store import layout
from enginesmith.store.backend import ABANDONED_SECONDS, StoreFullError
from enginesmith.store.leases import Lease
from enginesmith.store.mark import check_is_store

log = logging.getLogger(__name__)

_DELETES_BETWEEN_CHECKS = 500
_ROOM_BYTES = 16 << 20  # ample for gc's own lease and the catalogs that it rewrites


def find_garbage(registry: Registry, retention: Retention) -> Garbage:
    """What `collect` would remove now. Changes nothing."""
    check_is_store(registry.backend)
    return Survey(registry, retention).garbage()


def collect(registry: Registry, retention: Retention, grace_seconds: float) -> Garbage:
    """Remove the garbage, and return it. This is safe beside builds, and works on a full store."""
    check_is_store(registry.backend)
    registry.backend.drop_abandoned_uploads()
    early = Garbage()
    while True:
        try:
            garbage = _collect(registry, retention, grace_seconds)
        except StoreFullError:
            if _make_room(registry, retention, early):
                continue
            if not early.parts:
                raise StageError(
                    f"The store {registry.store.location} is full, and holds no files that gc may "
                    "remove. Lower --keep and --keep-days, or give the store more space."
                ) from None
            log.warning("The store is still full. Give it more space, and run gc again.")
            return early
        garbage.parts |= early.parts
        return garbage


def _collect(registry: Registry, retention: Retention, grace_seconds: float) -> Garbage:
    backend = registry.backend
    registry.store.prepare()
    with Lease(backend, layout.GC_LEASE) as lease:
        garbage = Survey(registry, retention).garbage()
        if marked := garbage.places:
            log.info("Marked %d things; checking again in %g s", len(marked), grace_seconds)
            time.sleep(grace_seconds)
            lease.announce(marked)
            survey = Survey(registry, retention, marked)
            for name in {release.partition("@")[0] for release in garbage.releases}:
                _check_held(lease)
                registry.change(name, partial(_unlist, survey))
            garbage = Survey(registry, retention, marked, keep_listed=True).garbage()
            # Whatever points at a file goes before the file.
            _delete(registry, lease, [*garbage.manifests, *garbage.records])
            _delete(registry, lease, [layout.signatures(*r.split("@")) for r in garbage.releases])
            _delete(registry, lease, [entry.key for entry in garbage.files])
            _delete(registry, lease, [*map(layout.seal, garbage.parts)])
        long_ago = backend.now() - ABANDONED_SECONDS
        claims = backend.entries(layout.LEASES) + backend.entries(layout.PINS)
        backend.delete(e.key for e in claims if e.modified < long_ago and layout.is_document(e.key))
    return garbage


def _make_room(registry: Registry, retention: Retention, removed: Garbage) -> bool:
    """Delete the largest unneeded parts without a lease; return whether there were any.

    The lease keeps a run from pinning what gc is deleting. In a full store no run can write a pin.
    """
    garbage = Survey(registry, retention).garbage()
    sizes = {prefix: sum(e.size for e in entries) for prefix, entries in garbage.parts.items()}
    freed = 0
    for prefix in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if freed < _ROOM_BYTES:
            removed.parts[prefix] = garbage.parts[prefix]
            registry.backend.delete([*(e.key for e in garbage.parts[prefix]), layout.seal(prefix)])
            freed += sizes[prefix]
    return bool(sizes)


def _delete(registry: Registry, lease: Lease, keys: list[str]) -> None:
    for start in range(0, len(keys), _DELETES_BETWEEN_CHECKS):
        _check_held(lease)
        registry.backend.delete(keys[start : start + _DELETES_BETWEEN_CHECKS])


def _check_held(lease: Lease) -> None:
    if not lease.held:
        raise TransientError("gc lost its lease, so it stopped before deleting more. Run it again.")


def _unlist(survey: Survey, catalog: Catalog) -> None:
    kept = survey.kept_releases(catalog)
    catalog.collected.extend(r.id for r in catalog.releases if not (r.id in kept or r.revoked))
    catalog.releases[:] = [r for r in catalog.releases if r.id in kept or r.revoked]
