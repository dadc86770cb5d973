"""A name's catalog: its releases, channels and revocations, and the rules for changing them.

They share one document so that one compare-and-swap decides every race between publishing,
promoting, revoking and gc, and so that a reader needs no right to list the bucket. `reconcile.py`
checks it against the manifests and revocations.
"""

from bisect import insort
from datetime import datetime
from typing import Literal, TypeVar

from pydantic import AwareDatetime, BaseModel

from enginesmith.errors import InputError, did_you_mean
from enginesmith.machine import Target
from enginesmith.registry.manifest import Manifest
from enginesmith.registry.references import ReleaseReference, short
from enginesmith.store.documents import Document
from enginesmith.values import Name, Value

Outcome = Literal["moved", "unchanged", "held", "superseded"]
Action = Literal["build", "scheduled", "promote", "rollback"]


class Revocation(Document):
    reason: str
    at: AwareDatetime
    by: str


class Verdict(Value):
    """What the gate said when it judged a release again, after it was published."""

    failure: str | None
    """Why the release is wrong. None when a later pass withdrew that."""
    at: AwareDatetime
    by: str


class Release(Value):
    """A catalog's entry for a release: enough to list and choose it without its manifest."""

    id: Name
    key: str
    target: Target
    created_at: AwareDatetime
    size: int
    revoked: Revocation | None = None
    tp_size: int | None = None
    recovered_at: AwareDatetime | None = None
    """When it was found missing from the catalog. gc counts its age from then."""

    @classmethod
    def of(cls, manifest: Manifest, recovered_at: datetime | None = None) -> "Release":
        return cls(
            id=manifest.id,
            key=manifest.key,
            target=manifest.target,
            created_at=manifest.created_at,
            size=manifest.size,
            tp_size=manifest.tp_size,
            recovered_at=recovered_at,
        )


class Move(Value):
    release: str
    action: Action
    at: AwareDatetime
    by: str


_Item = TypeVar("_Item", Move, Verdict)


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
    verdicts: dict[str, list[Verdict]] = {}
    """By release id, oldest first."""
    collected: list[str] = []
    """The ids that gc removed, so that a manifest it has yet to delete is not taken for a loss."""

    def add(self, release: Release) -> None:
        """List a release that was missing, in its place by age."""
        insort(self.releases, release, key=lambda each: each.created_at)

    def revoke(self, release_id: str, revocation: Revocation) -> None:
        """Mark the release as revoked. The first revocation stays."""
        release = self.release(release_id)
        revoked = release.model_copy(update={"revoked": release.revoked or revocation})
        self.releases[self.releases.index(release)] = revoked

    def failure(self, release_id: str) -> Verdict | None:
        """The verdict that stands against the release, if revalidation found it wrong."""
        verdicts = self.verdicts.get(release_id)
        return verdicts[-1] if verdicts and verdicts[-1].failure is not None else None

    def absorb(self, other: "Catalog") -> list[str]:
        """Take over the decisions that another copy holds and this one lacks, and name them."""
        lacked = []
        for channel, pointers in other.channels.items():
            for theirs in pointers:
                if (mine := self.pointer(channel, theirs.target)) is None:
                    mine = Pointer(target=theirs.target, history=[], as_of=theirs.as_of)
                    self.channels.setdefault(channel, []).append(mine)
                mine.as_of = max(mine.as_of, theirs.as_of)
                if _catch_up(mine.history, theirs.history):
                    lacked.append(f"the last moves of the channel '{channel}'")
        for release_id, verdicts in other.verdicts.items():
            if _catch_up(self.verdicts.setdefault(release_id, []), verdicts):
                lacked.append(f"the last verdict on {short(release_id)}")
        self.collected[:] = dict.fromkeys([*self.collected, *other.collected])
        listed, on_channels = {r.id: r for r in self.releases}, self.channels_at()
        for release in other.releases:
            if release.id not in listed and (release.revoked or release.id in on_channels):
                self.add(release)
                lacked.append(f"release {short(release.id)}")
            elif release.revoked and not listed[release.id].revoked:
                self.revoke(release.id, release.revoked)
                lacked.append(f"the revocation of {short(release.id)}")
        gone = set(other.collected) - on_channels.keys()
        self.releases[:] = [r for r in self.releases if r.revoked or r.id not in gone]
        return list(dict.fromkeys(lacked))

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

    def candidates(self, reference: ReleaseReference) -> list[Release]:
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
        sound = {
            release.id: release
            for release in self.releases
            if not release.revoked and not self.failure(release.id)
        }
        return next((sound[earlier] for earlier in pointer.earlier() if earlier in sound), None)

    def check_not_revoked(self, release: Release) -> None:
        if revoked := release.revoked:
            raise InputError(
                f"{self.name}@{short(release.id)} was revoked by {revoked.by} on "
                f"{revoked.at:%Y-%m-%d}: {revoked.reason!r}. Use another release; its publisher "
                "can roll the channel back or build a new one with --rebuild."
            )

    def check_promotable(self, release: Release) -> None:
        """Refuse a release that was revoked, or that revalidation found wrong."""
        self.check_not_revoked(release)
        if verdict := self.failure(release.id):
            raise InputError(
                f"{self.name}@{short(release.id)} was judged wrong on {verdict.at:%Y-%m-%d}, after "
                f"it was published: {verdict.failure} No channel may move to it until it passes "
                "`enginesmith build RECIPE --revalidate`."
            )

    def move(self, channel: str, move: Move, as_of: datetime) -> Outcome:
        release = self.release(move.release)
        pointer = self.pointer(channel, release.target)
        if pointer and move in pointer.history:
            return "moved"  # this very write landed, though its answer was lost
        self.check_promotable(release)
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


def _catch_up(mine: list[_Item], theirs: list[_Item]) -> bool:
    """Merge two histories into the first; return whether it lacked anything."""
    if mine[: len(theirs)] == theirs or set(theirs) <= set(mine):
        return False
    if theirs[: len(mine)] == mine:
        mine[:] = theirs
    else:  # each went on without the other, so only the time tells which decision stands
        mine[:] = sorted(dict.fromkeys(theirs + mine), key=lambda each: each.at)
    return True
