"""Publishing releases, finding them, and moving channels."""

import getpass
import socket
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TypeVar

from enginesmith.errors import InputError, IntegrityError
from enginesmith.redaction import redact, redact_document
from enginesmith.registry.catalog import Action, Catalog, Move, Outcome, Release, Revocation
from enginesmith.registry.manifest import Details, Manifest, Part
from enginesmith.registry.reader import Reader
from enginesmith.registry.references import check_channel, short
from enginesmith.store import Record, Store, layout
from enginesmith.store.backend import Blob
from enginesmith.store.documents import update
from enginesmith.store.threads import in_parallel
from enginesmith.values import check_name

_PRIVATE_KINDS = ("source", "checkpoint", "upload")
_Result = TypeVar("_Result")


class Registry(Reader):
    def __init__(self, store: Store) -> None:
        super().__init__(store.backend)
        self.store = store

    def find(self, name: str, release_key: str) -> Manifest | None:
        """The newest release with this key, if it is whole. A revoked one is returned too."""
        release = self.catalog(name).with_key(release_key)
        manifest = self._readable(name, release)
        return (
            manifest
            if release and manifest and (release.revoked or self._whole(manifest))
            else None
        )

    def publish(
        self,
        name: str,
        release_key: str,
        parts: Mapping[str, Record],
        details: Details,
        *,
        replace: bool = False,
    ) -> Manifest:
        """The key's release: a new one, unless a whole one exists and `replace` is off."""
        for record in parts.values():
            if record.kind in _PRIVATE_KINDS:
                raise ValueError(f"a {record.kind} is never published")
        self.check_toolchain(name, details.target.toolchain)
        with self.store.pins():
            shared = {
                folder.strip("/"): Part(
                    id=self.store.parts.share(record, name).split("/")[-2], files=record.files
                )
                for folder, record in parts.items()
                if record.files
            }
            previous = self.catalog(name).with_key(release_key)
            if not replace and (existing := self.find(name, release_key)):
                return existing
            fields = details.model_dump(mode="json", include=set(Details.model_fields))
            for kind, key in sorted({(record.kind, record.key) for record in parts.values()}):
                fields["records"][kind] = sorted({*fields["records"].get(kind, []), key})
            draft = Manifest(
                **redact_document(fields),
                name=name,
                key=release_key,
                created_at=self.store.now(),
                created_by=_user(),
                parts=shared,
            )
            return self._commit(Manifest.decode(draft.encode(), name), previous)

    def advance(
        self, name: str, channel: str, manifest: Manifest, *, started_at: datetime, scheduled: bool
    ) -> Outcome:
        """Move a channel for a passing run, which read `store.now()` when it started."""
        move = self._move(manifest.id, "scheduled" if scheduled else "build")
        as_of = min(started_at, move.at)  # a fast clock must not lock later runs out
        check_channel(channel)
        return self.change(name, lambda catalog: catalog.move(channel, move, as_of))

    def promote(self, name: str, release_ids: Sequence[str], channel: str) -> list[Outcome]:
        """Point a channel at releases of different targets: at all of them, or at none."""
        check_channel(channel)
        with self.store.pins():
            moves = [self._move(self._sound(name, each).id, "promote") for each in release_ids]
            return self.change(name, lambda c: [c.move(channel, move, move.at) for move in moves])

    def rollback(self, name: str, channel: str, from_id: str) -> Release:
        """Go back from a channel's release, and hold off scheduled runs until a person moves it."""
        catalog = self.existing_catalog(name)
        target = catalog.release(from_id).target
        pointer = catalog.pointer(channel, target)
        if not pointer or not (release := catalog.rollback_target(pointer)):
            raise InputError(
                f"{name}@{channel} has no earlier release for {target} to go back to. "
                f"Choose one from `enginesmith list {name}` and promote it."
            )

        def go_back(catalog: Catalog) -> None:
            now = catalog.pointer(channel, target)
            if now and now.release != from_id and move not in now.history:
                raise InputError(f"{name}@{channel} was just moved by someone else. Look again.")
            catalog.move(channel, move, move.at)

        with self.store.pins():
            move = self._move(self._sound(name, release.id).id, "rollback")
            self.change(name, go_back)
        return release

    def revoke(self, name: str, release_id: str, reason: str) -> Revocation:
        if not reason.strip():
            raise InputError("Give a --reason: it is what those who fetch the release will see.")
        revocation = Revocation(reason=redact(reason.strip()), at=self.store.now(), by=_user())

        def mark(catalog: Catalog) -> Revocation:
            release = catalog.release(release_id)
            revoked = release.revoked or revocation
            index = catalog.releases.index(release)
            catalog.releases[index] = release.model_copy(update={"revoked": revoked})
            return revoked

        revoked = self.change(name, mark)
        # A second copy, so that a catalog rebuilt after damage still blocks the release.
        self.backend.write(layout.revocation(name, release_id), revoked.encode())
        return revoked

    def change(self, name: str, edit: Callable[[Catalog], _Result]) -> _Result:
        """Apply `edit` to the name's catalog, again if someone else changed it meanwhile."""
        results = []

        def edited(blob: Blob | None) -> Catalog:
            catalog = self._decode(name, blob)
            results.append(edit(catalog))
            return catalog

        update(self.backend, layout.catalog(check_name(name, "name")), edited)
        return results[-1]

    def _sound(self, name: str, release_id: str) -> Release:
        """The release, if a channel may point at it."""
        catalog = self.existing_catalog(name)
        release = catalog.release(release_id)
        catalog.check_not_revoked(release)
        if not self._whole(self.manifest(name, release.id)):
            raise IntegrityError(
                f"{name}@{short(release.id)} has missing or damaged files, so no channel may "
                f"point at it. `enginesmith verify {name}@{short(release.id)}` lists them."
            )
        return release

    def _commit(self, manifest: Manifest, replaces: Release | None) -> Manifest:
        def add(catalog: Catalog) -> str:
            catalog.check_toolchain(manifest.target.toolchain)
            current = catalog.with_key(manifest.key)
            if current and (replaces is None or current.id != replaces.id):
                return current.id  # a concurrent run published this key first; gc takes ours
            catalog.releases.append(Release.of(manifest))
            return manifest.id

        key = layout.manifest(manifest.name, manifest.id)
        self.store.pin(key)
        self.backend.write(key, manifest.encode())
        winner = self.change(manifest.name, add)
        return manifest if winner == manifest.id else self.manifest(manifest.name, winner)

    def _whole(self, manifest: Manifest) -> bool:
        prefixes = {manifest.prefix(part): part.files for part in manifest.parts.values()}
        self.store.pin(layout.manifest(manifest.name, manifest.id), *prefixes)
        # Read again, now that it is pinned: gc may have come first.
        listed = manifest.id in {release.id for release in self.catalog(manifest.name).releases}
        return listed and all(
            in_parallel(lambda part: self.store.parts.is_intact(*part), prefixes.items())
        )

    def _move(self, release_id: str, action: Action) -> Move:
        return Move(release=release_id, action=action, at=self.store.now(), by=_user())


def _user() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user often has no name
        return socket.gethostname()
