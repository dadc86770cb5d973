"""A state machine that drives a real store at random, and checks it against its own notes."""

import hashlib
import json
import random
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import enginesmith
from enginesmith.errors import EnginesmithError, InputError, IntegrityError
from enginesmith.machine import Target
from enginesmith.registry import Registry
from enginesmith.registry.garbage import Retention
from enginesmith.registry.gc import collect
from enginesmith.registry.reader import Reader
from enginesmith.registry.verify import catalog_problems, repair_catalog
from enginesmith.store import layout, open_store
from tests.soak.backends import FAULTS, Crash, Snapshot, spoiled
from tests.support.releases import A100, H100, publish, read_files

NAME = "llama"
CHANNELS = ("latest", "prod")
CATALOG, COPY = layout.catalog(NAME), layout.catalog_copy(NAME)
# How often each step is taken. A quarter of those in the first group suffer a fault.
WRITING_STEPS = {
    "publish": 12,
    "promote": 12,
    "rollback": 8,
    "revoke": 3,
    "judge": 3,
    "gc": 8,
    "repair": 8,
}
STEPS = WRITING_STEPS | {
    "fetch": 12,
    "back_up": 6,
    "lose_catalog": 10,
    "lose_file": 6,
    "restore": 12,
}


@dataclass(frozen=True)
class Known:
    """A release whose manifest was once in the store."""

    label: str
    target: Target
    files: dict
    """By path in a fetched release: the key in the store, and the right bytes."""


class Machine:
    """One store's life. `run` raises AssertionError when a rule is broken."""

    def __init__(self, location, dest, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.registry = Registry(open_store(location))
        self.backend = self.registry.backend
        self.snapshot = Snapshot(self.backend)
        self.dest = dest
        self.trail, self.outcomes = [], Counter()
        self.releases, self.channels = {}, {}
        self.revoked, self.wrong = set(), set()
        self.backups = []
        self.lost = {}  # by key, the bytes of each file that this machine has destroyed
        self.excused = set()  # releases that such a loss may have broken for good
        self.must_repair = False  # a catalog or revocation is lost; one such loss at a time
        self.unreadable = False
        self.forgetful = False  # a loss has taken decisions that no other file holds
        self.fault = None
        self.registry.store.prepare()

    def run(self, steps):
        try:
            for _ in range(steps):
                self.step()
        except Exception as error:
            last = "\n".join(map(str, self.trail[-15:]))
            error.add_note(f"Step {len(self.trail)} of seed {self.seed}, after:\n{last}")
            raise

    def step(self):
        [name] = self.random.choices([*STEPS], [*STEPS.values()]) if self.releases else ["publish"]
        self.fault = None
        if name in WRITING_STEPS and self.random.random() < 0.25:
            last = {"publish": 24, "gc": 9}.get(name, 4)
            self.fault = self.random.choice(FAULTS), self.random.randint(1, last)
        self.trail.append([name, self.fault])
        # What the step may change if it fails, and what it may remove.
        self.may_move, self.may_judge, self.may_go = {}, set(), set()
        whole = set(filter(self.is_whole, self.releases))
        try:
            with spoiled(self.backend, *self.fault) if self.fault else nullcontext():
                getattr(self, name)()
            outcome = "done"
        except (EnginesmithError, Crash) as error:
            outcome = "faulted" if self.fault else "refused"
            self.trail[-1].append(repr(error))
            explained = self.must_repair or self.lost or self.excused or self.fault
            if not (explained or isinstance(error, InputError)):
                raise
        if self.fault:  # time passes, and what the dead process held expires
            held = self.backend.entries(layout.LEASES) + self.backend.entries(layout.PINS)
            self.backend.delete([entry.key for entry in held])
        self.outcomes[name, outcome] += 1
        self.check(whole)

    # The steps.

    def publish(self):
        label, target = str(self.random.randrange(12)), self.random.choice([A100, A100, H100])
        channel = self.random.choice([*CHANNELS, None])
        self.trail[-1] += [label, target.gpu, channel]
        twins = [i for i, r in self.releases.items() if (r.label, r.target) == (label, target)]
        self.may_move = {(channel, target): lambda i: self.releases[i].label == label}
        parts = {"engine": {"rank0.engine": _engine(label)}}
        manifest = publish(
            self.registry.store,
            label,
            target=target,
            channel=channel,
            parts=parts,
            keys={"validation": label},
        )
        assert not (twins and twins[-1] in self.revoked), "a revoked release was published again"
        if channel:
            self.moved(channel, target, manifest.id)

    def promote(self):
        chosen, channel = self.any_release(), self.random.choice(CHANNELS)
        target = self.releases[chosen].target
        self.may_move = {(channel, target): chosen.__eq__}
        self.registry.promote(NAME, [chosen], channel)
        self.moved(channel, target, chosen)

    def rollback(self):
        if self.channels:
            (channel, target), current = self.random.choice([*self.channels.items()])
            self.may_move = {(channel, target): lambda _: True}
            self.moved(channel, target, self.registry.rollback(NAME, channel, current).id)

    def revoke(self):
        chosen = self.any_release()
        self.registry.revoke(NAME, chosen, "wrong answers")
        self.revoked.add(chosen)

    def judge(self):
        label = self.releases[self.any_release()].label
        failure = self.random.choice(["It repeats itself.", None])
        self.may_judge = {i for i, release in self.releases.items() if release.label == label}
        judged = set(self.registry.record_verdict(NAME, label, failure))
        self.wrong = self.wrong | judged if failure else self.wrong - judged
        self.may_judge = set()

    def gc(self):
        keep, days = self.random.choice([(0, 0), (1, 0), (3, 0), (0, 1)])
        self.trail[-1] += [keep, days]
        retained = set(self.releases if days or self.unreadable else self.channels.values())
        if catalog := self.catalog():
            for target in (A100, H100):
                listed = [r.id for r in catalog.releases if r.target == target and not r.revoked]
                retained.update(listed[::-1][:keep])
            pointers = [pointer for each in catalog.channels.values() for pointer in each]
            retained.update(r.id for r in map(catalog.rollback_target, pointers) if r)
        self.may_go = self.releases.keys() - retained
        collect(self.registry, Retention(keep, days), grace_seconds=0)

    def repair(self):
        repair_catalog(self.registry, NAME)
        self.must_repair = self.unreadable = False
        if not self.lost:
            self.snapshot.refresh()
            assert catalog_problems(Reader(self.snapshot), NAME) == []

    def fetch(self):
        chosen = self.any_release()
        selector, target = chosen, self.releases[chosen].target
        if self.channels and self.random.random() < 0.7:
            (selector, target), chosen = self.random.choice([*self.channels.items()])
        before = read_files(self.dest)
        try:
            enginesmith.fetch(
                f"{NAME}@{selector}",
                self.dest,
                store=self.backend.location,
                gpu=target.gpu,
                toolchain_version=target.version,
            )
        except EnginesmithError:
            assert read_files(self.dest) == before, "a failed fetch changed its folder"
            sound = self.is_whole(chosen) and chosen not in self.revoked and not self.unreadable
            assert not (sound and selector in CHANNELS), "a sound channel could not be fetched"
            raise
        files = read_files(self.dest)
        del files[".fetched.json"]
        assert chosen not in self.revoked, "a revoked release was fetched"
        assert hashlib.sha256(files.pop("manifest.json")).hexdigest() == chosen
        assert files == {path: data for path, (_, data) in self.releases[chosen].files.items()}

    def back_up(self):
        if not self.must_repair and self.snapshot.data(CATALOG) and self.snapshot.data(COPY):
            self.backups.append({key: self.snapshot.data(key) for key in (CATALOG, COPY)})

    def lose_catalog(self):
        if self.must_repair or any("/parts/" not in key for key in self.lost):
            return
        self.must_repair = True
        keys = self.random.choice([[CATALOG]] * 3 + [[COPY], [CATALOG, COPY], []])
        how = self.random.choice(["deleted", "truncated", *["stale"] * 2 * bool(self.backups)])
        self.trail[-1] += [keys, how]
        if not keys:
            self.backend.delete([layout.revocation(NAME, self.any_release())])
            return
        spared = {CATALOG: COPY, COPY: CATALOG}[keys[0]]
        self.forgetful = len(keys) == 2 or not self.holds_every_decision(spared)
        backup = self.random.choice(self.backups or [None])
        if self.forgetful:  # a later backup would bring back decisions that the notes have dropped
            self.backups = []
        for key in keys:
            if how == "deleted":
                self.backend.delete([key])
            else:
                self.backend.write(key, backup[key] if how == "stale" else b'{"format_v')
        no_copy = len(keys) == 2 or self.snapshot.data(COPY) is None
        self.unreadable = CATALOG in keys and (how == "truncated" or (how == "deleted" and no_copy))

    def lose_file(self):
        chosen = self.any_release()
        keys = [key for key, _ in self.releases[chosen].files.values()]
        key = self.random.choice(keys + [layout.manifest(NAME, chosen)] * (not self.must_repair))
        if key not in self.lost and (data := self.snapshot.data(key)):
            self.trail[-1].append(key)
            self.lost[key] = data
            if "/manifests/" in key:
                self.excused.add(chosen)  # a repair may give it up meanwhile
            self.may_go = set(self.releases)
            if self.random.random() < 0.5:
                self.backend.delete([key])
            else:
                self.backend.write(key, bytes(len(data)))

    def restore(self):
        if self.lost:
            self.backend.write(*self.lost.popitem())

    # The rules.

    def check(self, were_whole):
        self.snapshot.refresh()
        self.note_new_releases()
        for release_id in were_whole - self.may_go:
            assert self.is_whole(release_id), f"{release_id} was retained, and is gone"
        if (catalog := self.catalog()) is None:
            assert self.unreadable, "the catalog became unreadable"
            return
        self.unreadable = False  # a repair may have landed, though it seemed to fail
        revoked = {release.id for release in catalog.releases if release.revoked}
        assert self.revoked <= revoked, "a revoked release is no longer revoked"
        channels = _channels(catalog)
        wrong = set(filter(catalog.failure, self.releases))
        if self.forgetful:  # it may point at what gc has since removed
            self.excused.update(i for i in channels.values() if not self.is_whole(i))
        else:
            assert self.channels.keys() <= channels.keys(), "a channel is gone"
            for place, release_id in channels.items():
                allowed = self.may_move.get(place, lambda _: False)
                assert release_id == self.channels.get(place) or allowed(release_id), "a stray move"
            assert wrong ^ self.wrong <= self.may_judge, "a verdict changed by itself"
        self.channels, self.revoked, self.wrong, self.forgetful = channels, revoked, wrong, False
        for release_id in set(channels.values()) - self.excused:
            assert self.is_whole(release_id, self.lost), f"{release_id} is on a channel, and broken"

    def moved(self, channel, target, release_id):
        self.snapshot.refresh()
        self.note_new_releases()
        assert self.is_whole(release_id), "a channel moved to a broken release"
        assert release_id not in self.revoked | self.wrong, "a channel moved to a refused release"
        self.channels[channel, target], self.may_move = release_id, {}

    def is_whole(self, release_id, apart_from=()):
        key = layout.manifest(NAME, release_id)
        if (
            key not in apart_from
            and hashlib.sha256(self.snapshot.data(key) or b"").hexdigest() != release_id
        ):
            return False
        files = self.releases[release_id].files.values()
        return all(key in apart_from or self.snapshot.data(key) == data for key, data in files)

    def note_new_releases(self):
        for entry in self.snapshot.entries(layout.manifests(NAME)):
            if (release_id := entry.key[-69:-5]) not in self.releases:
                manifest = Reader(self.snapshot).manifest(NAME, release_id)
                label = manifest.keys["validation"]
                right = {
                    "engine/rank0.engine": _engine(label),
                    "adapters/support/weights.npy": label.encode(),
                }
                files = {path: (key, right[path]) for path, (key, _) in manifest.files().items()}
                self.releases[release_id] = Known(label, manifest.target, files)

    def holds_every_decision(self, key):
        """False after a write to the copy has failed, until the next change."""
        catalog, stored = self.catalog(), json.loads(self.snapshot.data(key) or "{}")
        truth = catalog.model_dump(mode="json")
        return all(stored.get(field) == truth[field] for field in ("channels", "verdicts"))

    def catalog(self):
        with suppress(IntegrityError):
            return Reader(self.snapshot).reconciled(NAME).catalog
        return None

    def any_release(self):
        """Mostly one that is still there."""
        present = list(filter(self.is_whole, self.releases))
        return self.random.choice(
            present if present and self.random.random() < 0.8 else [*self.releases]
        )


def _engine(label):
    return f"engine {int(label) % 3}".encode()  # releases share engines


def _channels(catalog):
    return {(name, p.target): p.release for name, each in catalog.channels.items() for p in each}
