"""Publishing releases, finding them, and moving channels."""

import getpass
import logging
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from enginesmith.errors import EnginesmithError, InputError, IntegrityError
from enginesmith.hashing import key_of
from enginesmith.redaction import redact, redact_document
from enginesmith.registry.catalog import (
    Action,
    Catalog,
    Move,
    Outcome,
    Release,
    Revocation,
    Verdict,
)
from enginesmith.registry.manifest import Details, Manifest, Part, format_for
from enginesmith.registry.reader import Reader
from enginesmith.registry.reconcile import read_revocation
from enginesmith.registry.references import check_channel, short
from enginesmith.store import Record, Store, layout
from enginesmith.store.backend import Blob, ConflictError
from enginesmith.store.documents import update
from enginesmith.store.threads import in_parallel
from enginesmith.values import check_name

log = logging.getLogger(__name__)

_PRIVATE_KINDS = ("source", "checkpoint", "upload")
_Result = TypeVar("_Result")


class Registry(Reader):
    def __init__(self, store: Store) -> None:
        super().__init__(store.backend)
        self.store = store

    def find(self, name: str, release_key: str) -> Manifest | None:
        """The newest release with this key, if it is whole. A revoked one is returned too."""
        release = self.catalog(name).with_key(release_key)
        manifest = self.readable(name, release.id) if release else None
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
        sign: Callable[[Manifest], object] | None = None,
    ) -> Manifest:
        """The key's release: a new one, unless a whole one exists and `replace` is off.

        `sign` is given a new release before anyone can see it.
        """
        for record in parts.values():
            if record.kind in _PRIVATE_KINDS:
                raise ValueError(f"a {record.kind} is never published")
        catalog = self.catalog(name)
        catalog.check_toolchain(details.target.toolchain)
        previous = catalog.with_key(release_key)
        if previous and not replace:
            catalog.check_not_revoked(previous)
        # Writing a manifest makes a release, so runs with one key take turns.
        with self.store.pins(), self.store.lease("manifest", key_of([name, release_key])):
            shared = {
                folder.strip("/"): Part(
                    id=self.store.parts.share(record, name).split("/")[-2], files=record.files
                )
                for folder, record in parts.items()
                if record.files
            }
            existing = self.find(name, release_key)
            if existing and not (replace and previous and previous.id == existing.id):
                return existing
            fields = details.model_dump(mode="json", include=set(Details.model_fields))
            for kind, key in sorted({(record.kind, record.key) for record in parts.values()}):
                fields["records"][kind] = sorted({*fields["records"].get(kind, []), key})
            draft = Manifest(
                **redact_document(fields),
                format_version=format_for(details.variant),
                name=name,
                key=release_key,
                created_at=self.store.now(),
                created_by=_user(),
                parts=shared,
            )
            manifest = Manifest.decode(draft.encode(), name)
            if sign:
                sign(manifest)
            return self._commit(manifest)

    def advance(
        self,
        name: str,
        channel: str,
        manifest: Manifest,
        *,
        started_at: datetime,
        scheduled: bool,
        order: tuple[str, ...] = (),
        group: str | None = None,
    ) -> Outcome:
        """Move a channel for a passing run, which read `store.now()` when it started.

        For a variant, `order` names all of its recipe's, and `group` the command that builds them.
        """
        move = self._move(manifest, "scheduled" if scheduled else "build", group)
        as_of = min(started_at, move.at)  # a fast clock must not lock later runs out
        check_channel(channel)
        return self.change(name, lambda catalog: catalog.move(channel, move, as_of, order))

    def promote(
        self, name: str, release_ids: Sequence[str], channel: str, source: str | None = None
    ) -> list[Outcome]:
        """Point a channel at releases of different targets or variants: at all, or at none.

        Variants keep the order that they have on the channel `source`.
        """
        check_channel(channel)
        group = uuid.uuid4().hex[:12]

        def move_all(catalog: Catalog) -> list[Outcome]:
            orders = [
                catalog.order_with(r.variant, source or channel) if r.variant else ()
                for r in releases
            ]
            return [catalog.move(channel, m, m.at, o) for m, o in zip(moves, orders, strict=True)]

        with self.store.pins():
            releases = [self._sound(name, each) for each in release_ids]
            # The latest move decides the channel's order, so the first release gets it.
            moves = [self._move(release, "promote", group) for release in releases[::-1]][::-1]
            return self.change(name, move_all)

    def rollback(self, name: str, channel: str, from_id: str) -> Release:
        """Go back from a channel's release, and hold off scheduled runs until a person moves it."""
        catalog = self.existing_catalog(name)
        was = catalog.release(from_id)
        pointer = catalog.pointer(channel, was.target, was.variant)
        if not pointer or not (release := catalog.rollback_target(pointer)):
            raise InputError(
                f"{name}@{channel} has no earlier release for {was.label} to go back to. "
                f"Choose one from `enginesmith list {name}` and promote it."
            )

        def go_back(catalog: Catalog) -> None:
            now = catalog.pointer(channel, was.target, was.variant)
            if now and now.release != from_id and move not in now.history:
                raise InputError(f"{name}@{channel} was just moved by someone else. Look again.")
            catalog.move(channel, move, move.at)

        with self.store.pins():
            move = self._move(self._sound(name, release.id), "rollback")
            self.change(name, go_back)
        return release

    def revoke(self, name: str, release_id: str, reason: str) -> Revocation:
        if not reason.strip():
            raise InputError("Give a --reason: it is what those who fetch the release will see.")
        revocation = Revocation(reason=redact(reason.strip()), at=self.store.now(), by=_user())

        with self.store.pins():
            release = self.existing_catalog(name).release(release_id)
            self.store.prepare()
            self.store.pin(layout.manifest(name, release.id))
            # The file first: once it is there the release is revoked, whatever a catalog says.
            with suppress(ConflictError):
                data = (release.revoked or revocation).encode()
                self.backend.swap(layout.revocation(name, release.id), data, None)
            revoked = read_revocation(self.backend, name, release.id) or revocation
            self.change(name, lambda catalog: catalog.revoke(release.id, revoked))
        return release.revoked or revoked

    def record_verdict(
        self,
        name: str,
        validation_key: str,
        failure: str | None,
        also: Callable[[Manifest], bool] = lambda _: False,
    ) -> list[str]:
        """Note that the gate has just judged these files: wrong, or for None, right.

        Returns the ids of the name's releases that rest on this validation, or that `also`
        accepts. No channel can move to them while the last verdict is a failure.
        """
        catalog = self.catalog(name)
        suspects = [r for r in catalog.releases if failure is not None or catalog.failure(r.id)]
        manifests = in_parallel(lambda release: self.readable(name, release.id), suspects)
        ids = [
            m.id for m in manifests if m and (m.keys.get("validation") == validation_key or also(m))
        ]
        verdict = Verdict(failure=failure and redact(failure), at=self.store.now(), by=_user())

        def note(catalog: Catalog) -> None:
            for release_id in ids:
                verdicts = catalog.verdicts.setdefault(release_id, [])
                if not verdicts or verdicts[-1].failure != verdict.failure:
                    verdicts.append(verdict)

        if ids:
            self.change(name, note)
        return ids

    def change(self, name: str, edit: Callable[[Catalog], _Result]) -> _Result:
        """Apply `edit` to the name's true catalog, again if someone else changed it meanwhile."""
        attempts = []

        def edited(blob: Blob | None) -> Catalog:
            found = self._reconcile(name, blob)
            attempts.append((edit(found.catalog), found.lacked))
            return found.catalog

        self.store.prepare()
        self.copy_catalog(update(self.backend, layout.catalog(check_name(name, "name")), edited))
        result, lacked = attempts[-1]
        if lacked:
            log.warning("Restored to the catalog of '%s': %s.", name, ", ".join(lacked))
        return result

    def copy_catalog(self, catalog: Catalog) -> None:
        """Update the catalog's second copy, which alone can restore channels and verdicts."""
        key = layout.catalog_copy(catalog.name)

        def merged(blob: Blob | None) -> Catalog:
            copy = catalog.model_copy(deep=True)
            if (stored := Catalog.salvage(blob, key)) and stored.name == catalog.name:
                copy.absorb(stored)  # a later change may have been copied first
            return copy

        try:
            update(self.backend, key, merged)
        except EnginesmithError as error:
            # The change itself is made, and must not be repeated. The next one is copied whole.
            log.warning("Could not update the copy of the catalog: %s", error)

    def _sound(self, name: str, release_id: str) -> Release:
        """The release, if a channel may point at it."""
        catalog = self.existing_catalog(name)
        release = catalog.release(release_id)
        catalog.check_promotable(release)
        if not self._whole(self.manifest(name, release.id)):
            raise IntegrityError(
                f"{name}@{short(release.id)} has missing or damaged files, so no channel may "
                f"point at it. `enginesmith verify {name}@{short(release.id)}` lists them."
            )
        return release

    def _commit(self, manifest: Manifest) -> Manifest:
        def add(catalog: Catalog) -> None:
            others = [release for release in catalog.releases if release.id != manifest.id]
            revoked = next((r.revoked for r in catalog.releases if r.id == manifest.id), None)
            release = Release.of(manifest).model_copy(update={"revoked": revoked})
            catalog.releases[:] = [*others, release]

        # This also writes a new name's catalog, so that a manifest without one always means a loss.
        self.change(manifest.name, lambda c: c.check_toolchain(manifest.target.toolchain))
        key = layout.manifest(manifest.name, manifest.id)
        self.store.pin(key)
        self.backend.write(key, manifest.encode())
        self.change(manifest.name, add)
        return manifest

    def _whole(self, manifest: Manifest) -> bool:
        prefixes = {manifest.prefix(part): part.files for part in manifest.parts.values()}
        self.store.pin(layout.manifest(manifest.name, manifest.id), *prefixes)
        # Read again, now that it is pinned: gc may have come first.
        listed = manifest.id in {release.id for release in self.catalog(manifest.name).releases}
        return listed and all(
            in_parallel(lambda part: self.store.parts.is_intact(*part), prefixes.items())
        )

    def _move(self, release: Release | Manifest, action: Action, group: str | None = None) -> Move:
        group = group if release.variant else None
        return Move(release=release.id, action=action, at=self.store.now(), by=_user(), group=group)


def _user() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user often has no name
        return socket.gethostname()
