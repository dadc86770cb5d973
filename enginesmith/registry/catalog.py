"""A name's catalog: its releases, channels and revocations, and the rules for changing them.

They share one document so that one compare-and-swap decides every race between publishing,
promoting, revoking and gc, and so that a reader needs no right to list the bucket.
"""

from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel

from enginesmith.errors import InputError, did_you_mean
from enginesmith.machine import Target
from enginesmith.registry.manifest import Manifest
from enginesmith.registry.references import Reference, short
from enginesmith.store.documents import Document
from enginesmith.values import Name, Value

Outcome = Literal["moved", "unchanged", "held", "superseded"]
Action = Literal["build", "scheduled", "promote", "rollback"]


class Revocation(Document):
    reason: str
    at: AwareDatetime
    by: str


class Release(Value):
    id: Name
    key: str
    target: Target
    created_at: AwareDatetime
    size: int
    revoked: Revocation | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> "Release":
        return cls(
            id=manifest.id,
            key=manifest.key,
            target=manifest.target,
            created_at=manifest.created_at,
            size=manifest.size,
        )


class Move(Value):
    release: str
    action: Action
    at: AwareDatetime
    by: str


class Pointer(BaseModel, defer_build=True):
    """A channel's release for one target."""

    target: Target
    history: list[Move]
    as_of: AwareDatetime
    """When the newest run or person that chose the current release set out."""

    @property
    def release(self) -> str:
        return self.history[-1].release

    @property
    def held(self) -> bool:
        return self.history[-1].action == "rollback"

    def earlier(self) -> list[str]:
        """Where successive rollbacks lead, nearest first; never to what was rolled back from."""
        trail: list[str] = []
        for move in self.history:
            if move.action == "rollback" and move.release in trail:
                del trail[trail.index(move.release) :]
            trail = [*(release for release in trail if release != move.release), move.release]
        return trail[-2::-1]


class Catalog(Document):
    """Changed in place, between reading it and swapping it back."""

    name: Name
    releases: list[Release] = []
    """Oldest first."""
    channels: dict[str, list[Pointer]] = {}

    def check_toolchain(self, toolchain: str) -> None:
        if self.releases and (kept := self.releases[0].target.toolchain) != toolchain:
            raise InputError(
                f"'{self.name}' holds {kept} engines, and this is a {toolchain} engine. "
                f"Set `toolchain: {{name: {kept}, ...}}` in the recipe, or use another name."
            )

    def with_key(self, key: str) -> Release | None:
        return next((release for release in reversed(self.releases) if release.key == key), None)

    def release(self, start_of_id: str) -> Release:
        found = [release for release in self.releases if release.id.startswith(start_of_id)]
        if len(found) != 1:
            problem = f"{len(found)} releases that start with" if found else "no release"
            raise InputError(
                f"'{self.name}' has {problem} {start_of_id}. "
                f"`enginesmith list {self.name}` shows their ids."
            )
        return found[0]

    def pointers(self, channel: str) -> list[Pointer]:
        if channel not in self.channels:
            hint = did_you_mean(channel, self.channels)
            raise InputError(f"'{self.name}' has no channel '{channel}'.{hint}")
        return self.channels[channel]

    def pointer(self, channel: str, target: Target) -> Pointer | None:
        return next((p for p in self.channels.get(channel, []) if p.target == target), None)

    def candidates(self, reference: Reference) -> list[Release]:
        """The release with that id, or a channel's releases: one per target."""
        if reference.is_release:
            return [self.release(reference.selector)]
        return [self.release(pointer.release) for pointer in self.pointers(reference.selector)]

    def channels_at(self) -> dict[str, list[str]]:
        """By release id, the channels that point at it now."""
        found: dict[str, list[str]] = {}
        for channel, pointers in sorted(self.channels.items()):
            for pointer in pointers:
                found.setdefault(pointer.release, []).append(channel)
        return found

    def rollback_target(self, pointer: Pointer) -> Release | None:
        sound = {release.id: release for release in self.releases if not release.revoked}
        return next((sound[earlier] for earlier in pointer.earlier() if earlier in sound), None)

    def check_not_revoked(self, release: Release) -> None:
        if revoked := release.revoked:
            raise InputError(
                f"{self.name}@{short(release.id)} was revoked by {revoked.by} on "
                f"{revoked.at:%Y-%m-%d}: {revoked.reason!r}. Use another release; its publisher "
                "can roll the channel back or build a new one with --rebuild."
            )

    def move(self, channel: str, move: Move, as_of: datetime) -> Outcome:
        release = self.release(move.release)
        pointer = self.pointer(channel, release.target)
        if pointer and move in pointer.history:
            return "moved"  # this very write landed, though its answer was lost
        self.check_not_revoked(release)
        same = pointer is not None and pointer.release == release.id
        if move.action == "scheduled" and (self._is_held(channel) or (pointer and pointer.held)):
            return "unchanged" if same else "held"
        if pointer is None:
            pointer = Pointer(target=release.target, history=[move], as_of=as_of)
            self.channels.setdefault(channel, []).append(pointer)
            return "moved"
        if move.action in ("build", "scheduled") and as_of < pointer.as_of:
            return "unchanged" if same else "superseded"
        pointer.as_of = max(as_of, pointer.as_of)
        if not same or pointer.held:
            pointer.history.append(move)
        return "unchanged" if same else "moved"

    def _is_held(self, channel: str) -> bool:
        """For every target, or an upgrade would bring back what was rolled back."""
        moves = [move for pointer in self.channels.get(channel, []) for move in pointer.history]
        by_people = sorted((m for m in moves if m.action != "scheduled"), key=lambda m: m.at)
        return bool(by_people) and by_people[-1].action == "rollback"
