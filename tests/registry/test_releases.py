import hashlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from enginesmith.errors import InputError, IntegrityError
from enginesmith.machine import Target
from enginesmith.registry import Details, Registry, check_channel, differences
from enginesmith.registry.verify import repair_catalog, verify
from enginesmith.store import layout, open_store
from tests.support.releases import A100, H100, flip_a_byte, maker, publish


def advance(registry, manifest, *, scheduled=False, started_at=None):
    started_at = started_at or registry.store.now()
    return registry.advance("llama", "latest", manifest, started_at=started_at, scheduled=scheduled)


def test_a_release_is_named_by_its_manifest_and_published_once(registry):
    manifest = publish(registry.store)
    stored = registry.store.backend.read(layout.manifest("llama", manifest.id)).data
    assert hashlib.sha256(stored).hexdigest() == manifest.id
    assert publish(registry.store).id == registry.find("llama", manifest.key).id == manifest.id
    assert registry.last("llama").id == manifest.id
    assert registry.find("llama", "another key") is registry.last("other") is None


def test_a_changed_adapter_does_not_duplicate_the_engine(registry):
    assert publish(registry.store, "one").id != publish(registry.store, "two").id
    keys = [entry.key for entry in registry.store.backend.entries("")]
    assert sum(key.endswith("rank0.engine") for key in keys) == 1


def test_replacing_a_release_keeps_the_old_one(local):
    engine, _ = local.store.produce("engine", "k", maker({"a": b"a"}))
    old, new = (
        local.publish("llama", "key", {"engine": engine}, Details(target=A100), replace=True)
        for _ in range(2)
    )
    assert local.find("llama", "key").id == new.id != local.manifest("llama", old.id).id


def test_nothing_is_published_without_its_parts_or_with_a_checkpoint(local):
    checkpoint, _ = local.store.produce("checkpoint", "k", maker({"a": b"weights"}))
    engine, _ = local.store.produce("engine", "k", maker({"a": b"a"}), name="llama")
    local.store.backend.delete([f"{engine.prefix}a"])
    with pytest.raises(IntegrityError, match="missing or damaged"):
        local.publish("llama", "key", {"engine": engine}, Details(target=A100))
    with pytest.raises(ValueError, match="never published"):
        local.publish("llama", "key", {"engine": checkpoint}, Details(target=A100))
    assert local.catalogs() == ([], {})


def test_secrets_do_not_reach_a_manifest(local, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-private-token")
    manifest = publish(local.store, sources={"model": ["https://x?t=a-private-token"]})
    assert manifest.sources == {"model": ["https://x?t=[redacted]"]}


def test_a_name_keeps_to_one_kind_of_toolchain(local):
    publish(local.store)
    with pytest.raises(InputError, match=r"holds tensorrt_llm.*torch"):
        publish(local.store, target=Target(toolchain="torch", version="2", gpu="cpu-x86-64"))


def test_an_upgrade_strands_no_consumer(local):
    old = publish(local.store)
    new = publish(local.store, target=H100)
    assert [local.current("llama", "latest", t).id for t in (A100, H100)] == [old.id, new.id]


@pytest.mark.parametrize("newer_run_was_cached", [False, True])
def test_a_slow_older_run_never_displaces_a_newer_one(local, newer_run_was_cached):
    newer = publish(local.store, "newer", channel="latest" if newer_run_was_cached else None)
    slow_start = local.store.now()
    assert advance(local, newer) == ("unchanged" if newer_run_was_cached else "moved")
    older = publish(local.store, "older", channel=None)
    assert advance(local, older, started_at=slow_start) == "superseded"
    assert local.current("llama", "latest", A100).id == newer.id


def test_a_fast_clock_does_not_lock_later_runs_out(local):
    one, two = (publish(local.store, label, channel=None) for label in ("one", "two"))
    advance(local, one, started_at=local.store.now() + timedelta(days=1))
    assert advance(local, two) == "moved"


def test_a_rollback_holds_off_scheduled_runs_until_a_person_moves_the_channel(registry):
    one, two = (publish(registry.store, label) for label in ("one", "two"))
    three = publish(registry.store, "three", channel=None)
    assert registry.rollback("llama", "latest", two.id).id == one.id
    outcomes = [advance(registry, manifest, scheduled=True) for manifest in (two, one, three)]
    assert outcomes == ["held", "unchanged", "held"]
    assert registry.promote("llama", [one.id], "latest") == ["unchanged"]
    assert advance(registry, three, scheduled=True) == "moved"


def test_rollbacks_go_further_back_and_skip_what_is_revoked(local):
    one, two, three, four = (publish(local.store, label) for label in "1234")
    local.revoke("llama", two.id, "wrong answers")
    assert local.rollback("llama", "latest", four.id).id == three.id
    with pytest.raises(InputError, match="just moved"):
        local.rollback("llama", "latest", four.id)
    assert local.rollback("llama", "latest", three.id).id == one.id
    with pytest.raises(InputError, match="no earlier release"):
        local.rollback("llama", "latest", one.id)
    assert advance(local, four) == "moved"
    assert local.rollback("llama", "latest", four.id).id == one.id


def test_a_rollback_whose_answer_was_lost_goes_back_once(flaky, minio_location):
    registry = Registry(open_store(minio_location))
    _, two, three = (publish(registry.store, label) for label in "123")
    flaky.spoil("lose-answer", "PUT", "catalog.json", times=1)
    registry.rollback("llama", "latest", three.id)
    assert registry.current("llama", "latest", A100).id == two.id


def test_a_revoked_release_is_neither_promoted_nor_published_again(local):
    manifest = publish(local.store)
    local.revoke("llama", manifest.id, "leaks prompts")
    assert local.revocation("llama", manifest.id).reason == "leaks prompts"
    with pytest.raises(InputError, match="leaks prompts"):
        local.promote("llama", [manifest.id], "prod")
    with pytest.raises(InputError, match="leaks prompts"):
        publish(local.store)
    assert len(local.catalog("llama").releases) == 1


def test_concurrent_publishes_and_promotions_lose_nothing(registry, caplog):
    def run(index):
        own = Registry(open_store(registry.store.location))
        manifest = publish(own.store, str(index % 4), channel=None)
        return manifest.id, own.promote("llama", [manifest.id], "prod")[0]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, range(8)))
    catalog = registry.catalog("llama")
    assert len(catalog.releases) == len({release for release, _ in results}) == 4
    moved = sorted(release for release, outcome in results if outcome == "moved")
    assert sorted(move.release for move in catalog.channels["prod"][0].history) == moved
    assert "catalog" not in caplog.text  # a change under way is not taken for a loss


@pytest.mark.parametrize("victim", ["engine", "manifest"])
def test_a_damaged_release_is_reported_and_the_next_build_mends_it(registry, victim):
    manifest = publish(registry.store)
    keys = {
        "engine": manifest.files()["engine/rank0.engine"][0],
        "manifest": layout.manifest("llama", manifest.id),
    }
    flip_a_byte(registry.store, keys[victim])
    assert keys[victim] in next(verify(registry, [("llama", manifest.id)])).problems[0]
    assert registry.find("llama", manifest.key) is None
    with pytest.raises(IntegrityError):
        registry.promote("llama", [manifest.id], "prod")
    mended = publish(registry.store)
    assert registry.current("llama", "latest", A100).id == mended.id
    assert not next(verify(registry, [("llama", mended.id)])).problems


def test_a_damaged_catalog_is_rebuilt_with_its_revocations(local):
    one, two = (publish(local.store, label) for label in "12")
    local.revoke("llama", one.id, "wrong answers")
    assert not repair_catalog(local, "llama")
    local.store.backend.write(layout.catalog("llama"), b"\0\0")
    with pytest.raises(IntegrityError, match="verify llama --repair"):
        publish(local.store, "3")
    assert repair_catalog(local, "llama")
    releases = local.catalog("llama").releases
    assert [(r.id, bool(r.revoked)) for r in releases] == [(one.id, True), (two.id, False)]


@pytest.mark.parametrize("channel", ["deadbeef", "123456", "Prod", "", "a/b", "../x", "prod\n"])
def test_a_bad_channel_is_refused(channel):
    with pytest.raises(InputError, match="channel"):
        check_channel(channel)


def test_differences_name_what_changed():
    old = {"flags": {"max_batch_size": 8, "same": (1, 2)}, "toolchain": {"version": "1.2.0"}}
    new = {"flags": {"max_batch_size": 16, "same": [1, 2]}, "adapters": {"tone": "ab" * 32}}
    assert differences(old, new) == [
        "adapters.tone none -> abababababab",
        "max_batch_size 8 -> 16",
        "toolchain.version 1.2.0 -> none",
    ]


def test_a_rollback_holds_other_targets_until_a_person_moves_the_channel(local):
    publish(local.store, "first")
    local.rollback("llama", "latest", publish(local.store, "second").id)
    upgraded = publish(local.store, "third", target=H100, channel=None)
    assert advance(local, upgraded, scheduled=True) == "held"
    assert advance(local, upgraded) == "moved"
    later = publish(local.store, "fourth", target=H100, channel=None)
    assert advance(local, later, scheduled=True) == "moved"


def test_an_upgrade_is_compared_with_the_release_on_the_same_gpu(local):
    old = publish(local.store, "old")
    upgraded = A100.model_copy(update={"version": "9.9"})
    assert local.current_on_gpu("llama", "latest", upgraded).id == old.id
    assert local.current_on_gpu("llama", "latest", H100) is None
