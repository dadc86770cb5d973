"""Garbage collection: mark, wait, say what is about to go, look again, and only then delete."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from enginesmith.errors import IntegrityError, TransientError
from enginesmith.machine import Target
from enginesmith.registry.catalog import Catalog
from enginesmith.registry.manifest import Manifest
from enginesmith.registry.registry import Registry
from enginesmith.store import Record, layout
from enginesmith.store.backend import ABANDONED_SECONDS, Entry
from enginesmith.store.leases import Lease, live_claim
from enginesmith.store.threads import in_parallel

log = logging.getLogger(__name__)

_DELETES_BETWEEN_CHECKS = 500


@dataclass(frozen=True)
class Retention:
    keep: int
    """The newest releases to keep of each name and target, whatever their age."""
    days: float
    """Releases made and cache records used within this time are kept."""


@dataclass
class Garbage:
    manifests: dict[str, Entry] = field(default_factory=dict)
    records: dict[str, Entry] = field(default_factory=dict)
    parts: dict[str, list[Entry]] = field(default_factory=dict)
    """By prefix."""

    @property
    def places(self) -> set[str]:
        return {*self.manifests, *self.records, *self.parts}

    @property
    def entries(self) -> list[Entry]:
        """In the order of deletion: whatever points at a file goes before the file."""
        files = [entry for entries in self.parts.values() for entry in entries]
        return [*self.manifests.values(), *self.records.values(), *files]

    @property
    def releases(self) -> list[str]:
        """As NAME@ID."""
        words = (key.removesuffix(".json").split("/") for key in sorted(self.manifests))
        return [f"{name}@{release_id}" for _, name, _, release_id in words]


def find_garbage(registry: Registry, retention: Retention) -> Garbage:
    """What `collect` would remove now. Changes nothing."""
    return _Survey(registry, retention).garbage()


def collect(registry: Registry, retention: Retention, grace_seconds: float) -> Garbage:
    backend = registry.store.backend
    with Lease(backend, layout.GC_LEASE) as lease:
        garbage = find_garbage(registry, retention)
        if marked := garbage.places:
            log.info("Marked %d things; checking again in %g s", len(marked), grace_seconds)
            time.sleep(grace_seconds)
            lease.announce(marked)
            survey = _Survey(registry, retention, marked)
            for name in {release.partition("@")[0] for release in garbage.releases}:
                _check_held(lease)
                if backend.read(layout.catalog(name)):
                    registry.change(name, partial(_unlist, survey))
            garbage = _Survey(registry, retention, marked, keep_listed=True).garbage()
            keys = [entry.key for entry in garbage.entries] + [*map(layout.seal, garbage.parts)]
            for start in range(0, len(keys), _DELETES_BETWEEN_CHECKS):
                _check_held(lease)
                backend.delete(keys[start : start + _DELETES_BETWEEN_CHECKS])
        long_ago = backend.now() - ABANDONED_SECONDS
        claims = backend.entries(layout.LEASES) + backend.entries(layout.PINS)
        backend.delete(entry.key for entry in claims if entry.modified < long_ago)
        backend.drop_abandoned_uploads()
    return garbage


def _check_held(lease: Lease) -> None:
    if not lease.held:
        raise TransientError("gc lost its lease, so it stopped before deleting more. Run it again.")


def _unlist(survey: "_Survey", catalog: Catalog) -> None:
    kept = survey.kept_releases(catalog)
    catalog.releases[:] = [r for r in catalog.releases if r.id in kept or r.revoked]


class _Survey:
    """One look at the store. Given `marked`, nothing else can be garbage."""

    def __init__(
        self,
        registry: Registry,
        retention: Retention,
        marked: set[str] | None = None,
        *,
        keep_listed: bool = False,
    ) -> None:
        self._registry = registry
        self._backend = backend = registry.store.backend
        self._keep = retention.keep
        self._cutoff = backend.now() - retention.days * 24 * 3600
        self._marked = marked
        self._keep_listed = keep_listed
        # Pins are read first: a run that unpins meanwhile has by then written what it made.
        self._needed: set[str] = set()
        for entry in backend.entries(layout.PINS):
            claim = live_claim(backend, entry.key, backend.read(entry.key))
            self._needed.update(claim.items if claim else ())

    def kept_releases(self, catalog: Catalog) -> set[str]:
        pointers = [pointer for channel in catalog.channels.values() for pointer in channel]
        kept = {pointer.release for pointer in pointers}
        kept.update(release.id for release in map(catalog.rollback_target, pointers) if release)
        newer: dict[Target, int] = defaultdict(int)
        for release in reversed(catalog.releases):
            recent = release.created_at.timestamp() > self._cutoff
            if release.revoked:  # stays listed, so that it is never published again
                wanted = layout.manifest(catalog.name, release.id) in self._needed
            else:
                newer[release.target] += 1
                wanted = (
                    self._keep_listed
                    or newer[release.target] <= self._keep
                    or self._is_needed(layout.manifest(catalog.name, release.id))
                )
            if recent or wanted:
                kept.add(release.id)
        return kept

    def garbage(self) -> Garbage:
        garbage = Garbage()
        stored = self._backend.entries(layout.NAMES) + self._backend.entries(layout.PRIVATE_PARTS)
        manifests: dict[str, list[Entry]] = defaultdict(list)
        parts: dict[str, list[Entry]] = defaultdict(list)
        for entry in stored:
            name = entry.key.split("/")[1]
            if prefix := layout.part_holding(entry.key):
                parts[prefix].append(entry)
            elif entry.key.startswith(layout.manifests(name)) and entry.key.count("/") == 3:
                manifests[name].append(entry)
        untouchable = tuple(
            layout.parts(name)
            for name, entries in manifests.items()
            if not self._survey_name(name, entries, garbage)
        )
        self._survey_records(garbage)
        garbage.parts = {
            prefix: entries
            for prefix, entries in parts.items()
            if not self._is_needed(prefix) and not prefix.startswith(untouchable)
        }
        return garbage

    def _survey_name(self, name: str, entries: list[Entry], garbage: Garbage) -> bool:
        """Note what the name's releases need; False if damage leaves that unknown."""
        if self._backend.read(layout.catalog(name)) is None:
            return False  # its manifests are all that a repair has to go on
        try:
            catalog = self._registry.catalog(name)
        except IntegrityError as error:
            log.warning("Leaving '%s' alone: %s", name, error)
            return False
        kept = self.kept_releases(catalog)
        listed = kept | {release.id for release in catalog.releases if release.revoked}
        staying = {layout.manifest(name, release_id) for release_id in listed}
        for entry in entries:
            if entry.key not in staying and not self._is_needed(entry.key):
                garbage.manifests[entry.key] = entry
        current = catalog.channels_at()
        found = in_parallel(partial(self._manifest, name), kept)
        for manifest in filter(None, found):
            self._needed.update(map(manifest.prefix, manifest.parts.values()))
            for kind, keys in manifest.records.items() if manifest.id in current else ():
                self._needed.update(layout.record(kind, key) for key in keys)
        return all(found)

    def _manifest(self, name: str, release_id: str) -> Manifest | None:
        try:
            return self._registry.manifest(name, release_id)
        except IntegrityError as error:
            log.warning("Keeping all the files of '%s': %s", name, error)
            return None

    def _survey_records(self, garbage: Garbage) -> None:
        entries = self._backend.entries(layout.RECORDS)
        records = in_parallel(lambda e: Record.salvage(self._backend.read(e.key), e.key), entries)
        for entry, record in zip(entries, records, strict=True):
            if entry.modified <= self._cutoff and not self._is_needed(entry.key):
                garbage.records[entry.key] = entry
            elif record:
                self._needed.add(record.prefix)

    def _is_needed(self, place: str) -> bool:
        return place in self._needed or (self._marked is not None and place not in self._marked)
