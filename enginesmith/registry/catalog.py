"""A name's catalog: its releases, channels and revocations, and the rules for changing them.

They share one document so that one compare-and-swap decides every race between publishing,
promoting, revoking and gc, and so that a reader needs no right to list the bucket. `reconcile.py`
checks it against the manifests and revocations.
"""

from bisect import insort
from collections.abc import Iterable
from datetime import datetime
from typing import Literal, TypeVar

from pydantic import AwareDatetime, BaseModel

from enginesmith.errors import InputError, did_you_mean
from enginesmith.machine import Target
from enginesmith.registry.manifest import Manifest, format_for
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
    variant: Name | None = None
    tp_size: int | None = None
    ranks: int | None = None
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
            variant=manifest.variant,
            tp_size=manifest.tp_size,
            ranks=manifest.ranks,
            recovered_at=recovered_at,
        )

    @property
    def label(self) -> str:
        """What tells it from the other releases of a channel."""
        return describe_target(self.target, self.variant)


def describe_target(target: Target, variant: str | None) -> str:
    """Return a target in words, after the variant's name if there is one."""
    return f"{variant} ({target})" if variant else str(target)


class Move(Value):
    release: str
    action: Action
    at: AwareDatetime
    by: str
    group: str | None = None
    """Shared by the variants that one command moved, so that they can be rolled back together."""


_Item = TypeVar("_Item", Move, Verdict)


class Pointer(BaseModel, defer_build=True):
    """A channel's release for one target and variant."""

    target: Target
    variant: Name | None = None
    order: tuple[Name, ...] = ()
    """All the variants that its recipe had at `as_of`, in the recipe's order."""
    history: list[Move]
    as_of: AwareDatetime
    """When the newest run or person that chose the current release set out."""

    @property
    def release(self) -> str:
        return self.history[-1].release

    @property
    def held(self) -> bool:
        return self.history[-1].action == "rollback"

    @property
    def arrival(self) -> Move:
        """The move that brought the current release, rather than a rollback that returned to it."""
        moves = [move for move in self.history if move.release == self.release]
        return next((move for move in reversed(moves) if move.action != "rollback"), moves[0])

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

    newest_format = 2

    def encode(self) -> bytes:
        """Write the oldest format that says all of it, so that older clients go on reading it."""
        needed = max((format_for(r.variant) for r in self.releases), default=1)
        return Document.encode(self.model_copy(update={"format_version": needed}))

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
                if (mine := self.pointer(channel, theirs.target, theirs.variant)) is None:
                    mine = theirs.model_copy(update={"history": []})
                    self.channels.setdefault(channel, []).append(mine)
                if theirs.as_of > mine.as_of:
                    mine.as_of, mine.order = theirs.as_of, theirs.order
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

    def pointer(self, channel: str, target: Target, variant: str | None = None) -> Pointer | None:
        pointers = self.channels.get(channel, [])
        return next((p for p in pointers if (p.target, p.variant) == (target, variant)), None)

    def variant_order(self, channel: str) -> list[str | None]:
        """The channel's variants in its latest recipe's order, then those of earlier recipes.

        None stands for the releases of a recipe without variants.
        """
        pointers = _newest_first(self.channels.get(channel, []))
        return list(dict.fromkeys(name for p in pointers for name in p.order or [None]))

    def is_replaced(self, channel: str, release: Release) -> bool:
        """Whether a later form of the release's recipe, which lacks its variant, has been built.

        Two recipes may share a name, so only one with its target or one of its variants counts.
        """
        if (own := self.pointer(channel, release.target, release.variant)) is None:
            return False
        related = (
            p for p in self.channels[channel] if p.target == own.target or {*p.order} & {*own.order}
        )
        return release.variant not in (_newest_first(related)[0].order or [None])

    def candidates(self, reference: ReleaseReference) -> list[Release]:
        """The release with that id, or a channel's releases in the order of their variants."""
        if reference.is_release:
            releases = [self.release(reference.selector)]
        else:
            releases = [self.release(p.release) for p in self.pointers(reference.selector)]
            order = self.variant_order(reference.selector)
            releases.sort(key=lambda release: order.index(release.variant))
        if chosen := [r for r in releases if reference.variant in (None, r.variant)]:
            return chosen
        hint = did_you_mean(str(reference.variant), {r.variant for r in releases if r.variant})
        raise InputError(f"{reference} has no variant '{reference.variant}'.{hint}")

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

    def move(
        self, channel: str, move: Move, as_of: datetime, order: tuple[str, ...] = ()
    ) -> Outcome:
        """Point the channel at a release, unless a hold or a later decision stands against that.

        `order` names all the variants of the release's recipe, where the caller knows them.
        """
        release = self.release(move.release)
        target, variant = release.target, release.variant
        pointer = self.pointer(channel, target, variant)
        if pointer and move in pointer.history:
            return "moved"  # this very write landed, though its answer was lost
        self.check_promotable(release)
        same = pointer is not None and pointer.release == release.id
        is_held = self._is_held(channel, variant) or (pointer and pointer.held)
        if move.action == "scheduled" and is_held:
            return "unchanged" if same else "held"
        order = (order or self.order_with(variant, channel)) if variant else ()
        if pointer is None:
            new = Pointer(target=target, variant=variant, order=order, history=[move], as_of=as_of)
            self.channels.setdefault(channel, []).append(new)
            return "moved"
        if move.action in ("build", "scheduled") and as_of < pointer.as_of:
            return "unchanged" if same else "superseded"
        pointer.as_of, pointer.order = max(as_of, pointer.as_of), order
        if not same or pointer.held:
            pointer.history.append(move)
        return "unchanged" if same else "moved"

    def order_with(self, variant: str, channel: str) -> tuple[str, ...]:
        """The latest order that has this variant: on the channel, or else on any other."""
        anywhere = _newest_first(p for pointers in self.channels.values() for p in pointers)
        pointers = [*_newest_first(self.channels.get(channel, [])), *anywhere]
        return next((p.order for p in pointers if variant in p.order), (variant,))

    def _is_held(self, channel: str, variant: str | None) -> bool:
        """For every target, or an upgrade would bring back what was rolled back.

        One variant's hold leaves the others free.
        """
        moves = [
            move
            for pointer in self.channels.get(channel, [])
            if variant is None or pointer.variant in (variant, None)
            for move in pointer.history
        ]
        by_people = sorted((m for m in moves if m.action != "scheduled"), key=lambda m: m.at)
        return bool(by_people) and by_people[-1].action == "rollback"


def _newest_first(pointers: Iterable[Pointer]) -> list[Pointer]:
    return sorted(pointers, key=lambda pointer: pointer.as_of, reverse=True)


def _catch_up(mine: list[_Item], theirs: list[_Item]) -> bool:
    """Merge two histories into the first; return whether it lacked anything."""
    if mine[: len(theirs)] == theirs or set(theirs) <= set(mine):
        return False
    if theirs[: len(mine)] == mine:
        mine[:] = theirs
    else:  # each went on without the other, so only the time tells which decision stands
        mine[:] = sorted(dict.fromkeys(theirs + mine), key=lambda each: each.at)
    return True
