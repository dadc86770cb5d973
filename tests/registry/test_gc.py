import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from enginesmith.errors import InputError, TransientError
from enginesmith.registry import gc
from enginesmith.registry.garbage import Retention
from enginesmith.registry.gc import collect, find_garbage
from enginesmith.registry.verify import verify
from enginesmith.store import StageOutput, layout, open_store
from enginesmith.store.leases import Lease
from tests.support.releases import flip_a_byte, maker, publish, read_files

NOTHING_EXTRA = Retention(keep=0, days=0)


def listed(registry):
    return [release.id for release in registry.catalog("llama").releases]


def during_grace(monkeypatch, action):
    monkeypatch.setattr(gc, "time", SimpleNamespace(sleep=lambda _: action()))


def test_gc_keeps_what_channels_rollbacks_and_the_nightly_run_need(registry):
    store = registry.store
    for key in ("current", "old"):
        store.produce("checkpoint", key, maker({"rank0": key.encode()}))
    promoted = publish(store, "0", channel="prod")
    old = publish(store, "1", records={"checkpoint": ["old"]})
    previous = publish(store, "2")
    current = publish(store, "3", records={"checkpoint": ["current"]})
    before = store.backend.entries("")

    planned = find_garbage(registry, NOTHING_EXTRA)
    assert store.backend.entries("") == before
    garbage = collect(registry, NOTHING_EXTRA, grace_seconds=0)
    assert garbage.places == planned.places
    assert garbage.releases == [f"llama@{old.id}"]
    assert len(garbage.parts) == 2  # the old adapter and the old checkpoint
    assert not any(store.backend.entries(prefix) for prefix in garbage.parts)

    assert listed(registry) == [promoted.id, previous.id, current.id]
    assert not any(f.problems for f in verify(registry, [("llama", i) for i in listed(registry)]))
    assert store.lookup("checkpoint", "old") is None
    assert all(store.lookup(kind, key) for kind, keys in current.records.items() for key in keys)
    assert registry.rollback("llama", "latest", current.id).id == previous.id


def test_uploads_stay_for_as_long_as_any_release_that_rests_on_them(local):
    records = {kind: ["k"] for kind in ("upload", "source", "calibration", "checkpoint")}
    for kind in records:
        local.store.produce(kind, "k", maker({"a": kind.encode()}))
    publish(local.store, "shipped", records=records, channel=None)
    collect(local, Retention(keep=1, days=0), grace_seconds=0)
    assert [bool(local.store.lookup(kind, "k")) for kind in records] == [True, True, True, False]


def test_retention_keeps_the_newest_and_the_recent(local):
    ids = [publish(local.store, label, channel=None).id for label in "123"]
    assert not find_garbage(local, Retention(keep=0, days=1)).places
    collect(local, Retention(keep=2, days=0), grace_seconds=0)
    assert listed(local) == ids[1:]


def test_a_record_ages_from_its_last_use(local):
    for key in ("used", "unused"):
        local.store.put("verdict", key, None, StageOutput({"verdict": "wrong"}))
        long_ago = time.time() - 40 * 24 * 3600
        os.utime(local.store.backend.local_path(layout.record("verdict", key)), (long_ago,) * 2)
    with local.store.pins():
        local.store.lookup("verdict", "used")
    garbage = find_garbage(local, Retention(keep=0, days=30))
    assert garbage.places == {layout.record("verdict", "unused")}


def test_what_is_pinned_or_promoted_after_marking_survives(registry, monkeypatch):
    running = open_store(registry.store.location)
    record, _ = running.produce("checkpoint", "k", maker({"rank0": b"weights"}))
    wanted, unwanted = (publish(running, label, channel=None) for label in "12")

    def meanwhile():
        running.lookup("checkpoint", "k")
        registry.promote("llama", [wanted.id], "prod")

    during_grace(monkeypatch, meanwhile)
    with running.pins():
        assert collect(registry, NOTHING_EXTRA, 0).releases == [f"llama@{unwanted.id}"]
        assert read_files(running.materialize(record)) == {"rank0": b"weights"}
    assert not next(verify(registry, [("llama", wanted.id)])).problems
    assert record.prefix in find_garbage(registry, NOTHING_EXTRA).parts


def test_a_run_that_pins_too_late_waits_for_gc_and_builds_again(local):
    store = local.store
    record, _ = store.produce("engine", "k", maker({"a": b"a"}))
    with ThreadPoolExecutor(1) as pool:
        with Lease(store.backend, layout.GC_LEASE) as lease:
            lease.announce([record.prefix])
            run = pool.submit(store.produce, "engine", "k", maker({"a": b"a"}))
            time.sleep(0.5)
            assert not run.done()
            store.backend.delete([f"{record.prefix}a"])
        assert run.result()[1]
    assert read_files(store.materialize(record)) == {"a": b"a"}


def test_a_release_that_gc_unlists_just_before_it_is_pinned_is_not_found(local, monkeypatch):
    manifest = publish(local.store, channel=None)

    def gc_comes_first(*_):
        local.change("llama", lambda catalog: catalog.collected.append(catalog.releases.pop().id))

    monkeypatch.setattr(local.store, "pin", gc_comes_first)
    assert local.find("llama", manifest.key) is None


def test_gc_that_lost_its_lease_deletes_nothing(local, monkeypatch):
    manifest = publish(local.store, channel=None)
    during_grace(monkeypatch, lambda: local.store.backend.write(layout.GC_LEASE, b"taken over"))
    with pytest.raises(TransientError, match="lost its lease"):
        collect(local, NOTHING_EXTRA, 0)
    assert local.find("llama", manifest.key).id == manifest.id


def test_a_revoked_release_loses_its_files_but_stays_revoked(local):
    bad = publish(local.store, "bad")
    publish(local.store, "good")
    local.revoke("llama", bad.id, "wrong answers")
    collect(local, NOTHING_EXTRA, 0)
    assert local.store.backend.read(bad.files()["adapters/support/weights.npy"][0]) is None
    with pytest.raises(InputError, match="wrong answers"):
        publish(local.store, "bad")


@pytest.mark.parametrize("damage", ["catalog", "no catalog", "manifest"])
def test_damage_never_makes_a_release_look_unused(local, damage):
    manifest = publish(local.store)
    if damage == "manifest":
        flip_a_byte(local.store, layout.manifest("llama", manifest.id))
    elif damage == "catalog":
        local.store.backend.write(layout.catalog("llama"), b"{")
    else:
        local.store.backend.delete([layout.catalog("llama")])
    garbage = collect(local, NOTHING_EXTRA, 0)
    assert not garbage.parts
    assert not garbage.releases
