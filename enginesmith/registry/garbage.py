"""What in a store nothing needs. Whatever cannot be accounted for is not garbage."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from enginesmith.errors import IntegrityError
from enginesmith.machine import Target
from enginesmith.registry.catalog import Catalog
from enginesmith.registry.manifest import Manifest
from enginesmith.registry.reader import Reader
from enginesmith.store import Record, layout
from enginesmith.store.backend import Entry
from enginesmith.store.leases import pinned
from enginesmith.store.threads import in_parallel

# What people uploaded. No build can make it again.
_UPLOADED_KINDS = {"upload", "source", "calibration"}


@dataclass(frozen=True)
class Retention:
    """How much gc keeps beyond what is in use."""

    keep: int
    """The newest releases to keep of each name, target and variant, whatever their age."""
    days: float
    """Releases made and cache records used within this time are kept."""


@dataclass
class Garbage:
    """What can go, by its place in the store."""

    manifests: dict[str, Entry] = field(default_factory=dict)
    records: dict[str, Entry] = field(default_factory=dict)
    parts: dict[str, list[Entry]] = field(default_factory=dict)
    """By prefix."""
    kinds: dict[str, str] = field(default_factory=dict)
    """By prefix, what a record says that the part is, such as "engine"."""
    left_alone: dict[str, str] = field(default_factory=dict)
    """By name, why nothing of it can go."""

    @property
    def places(self) -> set[str]:
        return {*self.manifests, *self.records, *self.parts}

    @property
    def files(self) -> list[Entry]:
        """The files of all the parts."""
        return [entry for entries in self.parts.values() for entry in entries]

    @property
    def size(self) -> int:
        return sum(e.size for e in (*self.manifests.values(), *self.records.values(), *self.files))

    @property
    def releases(self) -> list[str]:
        """As NAME@ID."""
        words = (key.removesuffix(".json").split("/") for key in sorted(self.manifests))
        return [f"{name}@{release_id}" for _, name, _, release_id in words]


class Survey:
    """One look at the store. Given `marked`, nothing else can be garbage."""

    def __init__(
        self,
        reader: Reader,
        retention: Retention,
        marked: set[str] | None = None,
        *,
        keep_listed: bool = False,
    ) -> None:
        self._reader = reader
        self._backend = reader.backend
        self._keep = retention.keep
        self._cutoff = self._backend.now() - retention.days * 24 * 3600
        self._marked = marked
        self._keep_listed = keep_listed
        # Pins are read first: a run that unpins meanwhile has by then written what it made.
        self._needed = pinned(self._backend)

    def kept_releases(self, catalog: Catalog) -> set[str]:
        """The ids of the releases whose files stay."""
        pointers = [pointer for channel in catalog.channels.values() for pointer in channel]
        kept = {pointer.release for pointer in pointers}
        kept.update(release.id for release in map(catalog.rollback_target, pointers) if release)
        newer: dict[tuple[Target, str | None], int] = defaultdict(int)
        for release in reversed(catalog.releases):
            recent = (release.recovered_at or release.created_at).timestamp() > self._cutoff
            if release.revoked:  # stays listed, so that it is never published again
                wanted = layout.manifest(catalog.name, release.id) in self._needed
            else:
                newer[release.target, release.variant] += 1
                wanted = (
                    self._keep_listed
                    or newer[release.target, release.variant] <= self._keep
                    or self._is_needed(layout.manifest(catalog.name, release.id))
                )
            if recent or wanted:
                kept.add(release.id)
        return kept

    def garbage(self) -> Garbage:
        """Everything that could go now."""
        garbage = Garbage()
        stored = self._backend.entries(layout.NAMES) + self._backend.entries(layout.PRIVATE_PARTS)
        manifests: dict[str, dict[str, Entry]] = {name: {} for name in self._reader.names()}
        parts: dict[str, list[Entry]] = defaultdict(list)
        for entry in stored:
            name = entry.key.split("/")[1]
            if prefix := layout.part_holding(entry.key):
                parts[prefix].append(entry)
            elif entry.key.startswith(layout.manifests(name)) and layout.is_document(entry.key):
                release_id = entry.key.removeprefix(layout.manifests(name)).removesuffix(".json")
                manifests.setdefault(name, {})[release_id] = entry
        for name, entries in manifests.items():
            try:
                garbage.manifests |= self._unneeded_manifests(name, entries)
            except IntegrityError as error:
                garbage.left_alone[name] = str(error)
                for manifest in in_parallel(partial(self._reader.readable, name), entries):
                    self._keep_records(manifest)
        self._survey_records(garbage)
        untouchable = tuple(map(layout.parts, garbage.left_alone))
        garbage.parts = {
            prefix: entries
            for prefix, entries in parts.items()
            if layout.is_our_part(prefix)
            and not (self._is_needed(prefix) or prefix.startswith(untouchable))
        }
        return garbage

    def _unneeded_manifests(self, name: str, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Note what the name's releases need. Raises IntegrityError if that is not certain."""
        found = self._reader.reconciled(name)
        if found.lacked:
            raise IntegrityError(self._reader.describe_staleness(found))
        if found.unreadable:
            raise IntegrityError(f"{found.unreadable[0]} is damaged, and no catalog lists it.")
        catalog = found.catalog
        # A copy that has fallen behind is what a lost catalog would be restored to.
        kept = self.kept_releases(catalog).union(found.copy.channels_at() if found.copy else ())
        current = catalog.channels_at()
        for manifest in in_parallel(partial(self._reader.manifest, name), kept):
            self._needed.update(map(manifest.prefix, manifest.parts.values()))
            self._keep_records(manifest, only_uploads=manifest.id not in current)
        staying = kept | {release.id for release in catalog.releases if release.revoked}
        return {
            entry.key: entry
            for release_id, entry in entries.items()
            if release_id not in staying and not self._is_needed(entry.key)
        }

    def _keep_records(self, manifest: Manifest | None, *, only_uploads: bool = False) -> None:
        for kind, keys in manifest.records.items() if manifest else ():
            if kind in _UPLOADED_KINDS or not only_uploads:
                self._needed.update(layout.record(kind, key) for key in keys)

    def _survey_records(self, garbage: Garbage) -> None:
        entries = [e for e in self._backend.entries(layout.RECORDS) if layout.is_document(e.key)]
        records = in_parallel(lambda e: Record.salvage(self._backend.read(e.key), e.key), entries)
        for entry, record in zip(entries, records, strict=True):
            unsure = garbage.left_alone and entry.key.split("/")[-2] in _UPLOADED_KINDS
            if entry.modified <= self._cutoff and not (unsure or self._is_needed(entry.key)):
                garbage.records[entry.key] = entry
                garbage.kinds |= {record.prefix: record.kind} if record else {}
            elif record:
                self._needed.add(record.prefix)

    def _is_needed(self, place: str) -> bool:
        return place in self._needed or (self._marked is not None and place not in self._marked)
