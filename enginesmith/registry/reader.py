"""Reading the registry, which takes no more than a reader's credentials."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from enginesmith.errors import InputError, IntegrityError, did_you_mean
from enginesmith.machine import Target
from enginesmith.registry.catalog import Catalog, Release, Revocation
from enginesmith.registry.manifest import Manifest
from enginesmith.registry.reconcile import (
    Reconciled,
    read_copy,
    read_manifest,
    read_revocation,
    reconcile,
)
from enginesmith.store import layout
from enginesmith.store.backend import AccessError, Backend, Blob
from enginesmith.store.documents import NewerFormatError
from enginesmith.store.records import Files
from enginesmith.store.threads import in_parallel
from enginesmith.values import check_name

log = logging.getLogger(__name__)


class Reader:
    """Looks up names, releases and channels. It writes nothing, and works without listing."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.reported: set[str] = set()
        """The names whose stale catalogs the user has been told of."""

    def catalog(self, name: str) -> Catalog:
        """The name's true catalog, also where the stored one is stale. Empty for a new name."""
        found = self.reconciled(name)
        if found.lacked and name not in self.reported:
            self.reported.add(name)
            log.warning("%s Going on with what it should say.", self.describe_staleness(found))
        return found.catalog

    def reconciled(self, name: str) -> Reconciled:
        """The name's true catalog, together with what the stored one lacks."""
        blob = self._stored(check_name(name, "name"))
        found = self._reconcile(name, blob)
        if found.lacked and self._stored(name) != blob:  # not stale: it was changed just now
            return self.reconciled(name)
        return found

    def describe_staleness(self, found: Reconciled) -> str:
        """Say what a stored catalog lacks, and how to repair it."""
        name, more = found.catalog.name, len(found.lacked) - 4
        return (
            f"The catalog of '{name}' is lost or out of date: it lacks "
            f"{', '.join(found.lacked[:4])}{f' and {more} more' if more > 0 else ''}. "
            f"Run `enginesmith verify {name} --repair`."
        )

    def existing_catalog(self, name: str) -> Catalog:
        catalog = self.catalog(name)
        if not catalog.releases:
            hint = ""
            with suppress(AccessError):
                hint = did_you_mean(name, set(self.names()) - {name})
            raise InputError(
                f"{self.backend.location} has no release of '{name}'. Check the name and --store."
                + hint
            )
        return catalog

    def names(self) -> list[str]:
        """Every name that has a folder, also one whose first build has published nothing yet."""
        return [
            name
            for name in self.backend.folders(layout.NAMES)
            if layout.is_document(layout.catalog(name))
        ]

    def catalogs(self) -> tuple[list[Catalog], dict[str, str]]:
        """The catalogs that list a release and, by name, why others could not be read."""
        damaged = {}

        def read(name: str) -> Catalog | None:
            try:
                return self.catalog(name)
            except (IntegrityError, NewerFormatError) as error:
                damaged[name] = str(error)
                return None

        found = in_parallel(read, self.names())
        return [each for each in found if each and each.releases], dict(sorted(damaged.items()))

    def manifest(self, name: str, release_id: str) -> Manifest:
        return read_manifest(self.backend, name, release_id)

    def check_not_revoked(self, catalog: Catalog, release: Release) -> None:
        """Refuse a revoked release. Its file is asked for by name, as a reader cannot list."""
        if revocation := read_revocation(self.backend, catalog.name, release.id):
            catalog.revoke(release.id, revocation)
        catalog.check_not_revoked(catalog.release(release.id))

    def last(self, name: str, variant: str | None = None) -> Manifest | None:
        """The newest release of this variant or, if it has none, of the name."""
        releases = self.catalog(name).releases
        releases = [release for release in releases if release.variant == variant] or releases
        return self.readable(name, releases[-1].id) if releases else None

    def current(
        self, name: str, channel: str, target: Target, variant: str | None = None
    ) -> Manifest | None:
        pointer = self.catalog(name).pointer(channel, target, variant)
        return self.readable(name, pointer.release) if pointer else None

    def current_on_gpu(
        self, name: str, channel: str, target: Target, variant: str | None = None
    ) -> Manifest | None:
        """For this target, or else the channel's newest for its GPU, as before an upgrade."""
        pointers = self.catalog(name).channels.get(channel, [])
        nearest = max(
            (p for p in pointers if (p.target.gpu, p.variant) == (target.gpu, variant)),
            key=lambda pointer: (
                pointer.target == target,
                pointer.target.backend == target.backend,
                pointer.history[-1].at,
            ),
            default=None,
        )
        return self.readable(name, nearest.release) if nearest else None

    def revoked_twin(self, name: str, parts: Mapping[str, Files]) -> Release | None:
        """The newest release that holds these very folders, if it is revoked."""
        releases = self.catalog(name).releases
        if not any(release.revoked for release in releases):
            return None
        for release in reversed(releases):
            manifest = self.readable(name, release.id)
            held = (
                {folder: part.files for folder, part in manifest.parts.items()} if manifest else {}
            )
            if all(held.get(folder) == files for folder, files in parts.items()):
                return release if release.revoked else None
        return None

    def revocation(self, name: str, release_id: str) -> Revocation | None:
        return self.catalog(name).release(release_id).revoked

    def check_toolchain(self, name: str, toolchain: str) -> None:
        self.catalog(name).check_toolchain(toolchain)

    def readable(self, name: str, release_id: str) -> Manifest | None:
        """The release's manifest, unless it is missing or damaged."""
        with suppress(IntegrityError):
            return self.manifest(name, release_id)
        return None

    def with_tp_sizes(self, catalog: Catalog) -> Catalog:
        """Fill in each release's TP from its manifest, where an early catalog does not hold it."""

        def filled(release: Release) -> Release:
            manifest = None if release.tp_size else self.readable(catalog.name, release.id)
            return release.model_copy(update={"tp_size": manifest.tp_size}) if manifest else release

        if not all(release.tp_size for release in catalog.releases):
            catalog.releases[:] = in_parallel(filled, catalog.releases)
        return catalog

    def _stored(self, name: str) -> Blob | None:
        try:
            return self.backend.read(layout.catalog(name))
        except AccessError:  # to a reader who may not list, also when it is gone
            if read_copy(self.backend, name):
                return None
            raise

    def _reconcile(self, name: str, blob: Blob | None) -> Reconciled:
        key = layout.catalog(name)
        where = f"{self.backend.location}/{key}"
        repair = f"Run `enginesmith verify {name} --repair`."
        try:
            stored = Catalog.decode(blob.data, where) if blob else Catalog(name=name)
        except IntegrityError as error:
            raise IntegrityError(f"{error} {repair}") from None
        if stored.name != name:
            raise IntegrityError(f"{where} is the catalog of '{stored.name}'. {repair}")
        found = reconcile(self.backend, stored)
        if blob is None and found.manifests and not found.copy:
            if blob := self.backend.read(key):  # the name's first release came just now
                return self._reconcile(name, blob)
            # Nothing says where its channels pointed, and a person should learn that.
            raise IntegrityError(f"{where} is missing, though '{name}' has releases. {repair}")
        return found
