"""Reading the registry, which takes no more than a reader's credentials."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress

from enginesmith.errors import InputError, IntegrityError, did_you_mean
from enginesmith.machine import Target
from enginesmith.registry.catalog import Catalog, Release, Revocation
from enginesmith.registry.manifest import Manifest
from enginesmith.store import layout
from enginesmith.store.backend import AccessError, Backend, Blob
from enginesmith.store.records import Files
from enginesmith.store.threads import in_parallel
from enginesmith.values import check_name


class Reader:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def catalog(self, name: str) -> Catalog:
        """Empty for a name that has no release."""
        return self._decode(name, self.backend.read(layout.catalog(check_name(name, "name"))))

    def existing_catalog(self, name: str) -> Catalog:
        catalog = self.catalog(name)
        if not catalog.releases:
            hint = ""
            with suppress(AccessError):
                hint = did_you_mean(name, set(self.backend.folders(layout.NAMES)) - {name})
            raise InputError(
                f"{self.backend.location} has no release of '{name}'. Check the name and --store."
                + hint
            )
        return catalog

    def catalogs(self) -> list[Catalog]:
        def read(name: str) -> Catalog | None:
            blob = self.backend.read(layout.catalog(name))
            return self._decode(name, blob) if blob else None

        found = in_parallel(read, self.backend.folders(layout.NAMES))
        return [catalog for catalog in found if catalog and catalog.releases]

    def manifest(self, name: str, release_id: str) -> Manifest:
        key = layout.manifest(name, release_id)
        where = f"{self.backend.location}/{key}"
        blob = self.backend.read(key)
        if blob is None or hashlib.sha256(blob.data).hexdigest() != release_id:
            raise IntegrityError(f"{where} is missing or does not match the release's id.")
        manifest = Manifest.decode(blob.data, where)
        if manifest.name != name:
            raise IntegrityError(f"{where} is a release of '{manifest.name}'.")
        return manifest

    def last(self, name: str) -> Manifest | None:
        releases = self.catalog(name).releases
        return self._readable(name, releases[-1] if releases else None)

    def current(self, name: str, channel: str, target: Target) -> Manifest | None:
        catalog = self.catalog(name)
        pointer = catalog.pointer(channel, target)
        return self._readable(name, catalog.release(pointer.release) if pointer else None)

    def current_on_gpu(self, name: str, channel: str, target: Target) -> Manifest | None:
        """For this target, or else the channel's newest for its GPU, as before an upgrade."""
        pointers = self.catalog(name).channels.get(channel, [])
        nearest = max(
            (pointer for pointer in pointers if pointer.target.gpu == target.gpu),
            key=lambda pointer: (pointer.target == target, pointer.history[-1].at),
            default=None,
        )
        return self.current(name, channel, nearest.target) if nearest else None

    def revoked_twin(self, name: str, parts: Mapping[str, Files]) -> Release | None:
        """The newest release that holds these very folders, if it is revoked."""
        releases = self.catalog(name).releases
        if not any(release.revoked for release in releases):
            return None
        for release in reversed(releases):
            manifest = self._readable(name, release)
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

    def _readable(self, name: str, release: Release | None) -> Manifest | None:
        with suppress(IntegrityError):
            return self.manifest(name, release.id) if release else None
        return None

    def _decode(self, name: str, blob: Blob | None) -> Catalog:
        if blob is None:
            return Catalog(name=name)
        try:
            return Catalog.decode(blob.data, f"{self.backend.location}/{layout.catalog(name)}")
        except IntegrityError as error:
            raise IntegrityError(
                f"{error} Restore it from a backup, or run `enginesmith verify {name} --repair`."
            ) from None
