"""A channel holds one release for each target and variant."""

import pytest

import enginesmith
from enginesmith import machine
from enginesmith.errors import InputError
from enginesmith.machine import Gpu
from enginesmith.registry.garbage import Retention
from enginesmith.registry.gc import find_garbage
from enginesmith.store import layout
from tests.support.releases import A100, H100, publish, publish_variants

VARIANTS = {"tp4": (A100, 4), "tp2": (A100, 2), "hopper": (H100, 1)}


@pytest.fixture
def fetch_on(store, tmp_path, monkeypatch):
    """The manifest that a machine with these GPUs gets."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def fetch(gpus, reference="llama", /, **stated):
        monkeypatch.setattr(machine, "local_gpus", lambda: [Gpu(n, n, 0, 80, "") for n in gpus])
        monkeypatch.setattr(machine, "installed_version", lambda _: None)
        dest = tmp_path / "dest"
        return enginesmith.fetch(reference, dest, store=store.location, **stated).manifest

    return fetch


def held(run, channel="latest"):
    return {
        v: shown["release"]
        for v, shown in run("show", f"llama@{channel}", "--json")["variants"].items()
    }


def ids(releases):
    return {name: release.id for name, release in releases.items()}


@pytest.mark.parametrize(
    ("gpus", "stated", "expected"),
    [
        ([A100.gpu] * 8, {}, "tp4"),
        ([A100.gpu] * 3, {}, "tp2"),
        ([A100.gpu, H100.gpu], {}, "hopper"),
        ([A100.gpu] * 8, {"variant": "tp2"}, "tp2"),
        ([], {"gpu": A100.gpu, "gpus": 2}, "tp2"),
        ([], {"gpu": H100.gpu}, "hopper"),
        ([], {"variant": "hopper"}, "hopper"),
    ],
)
def test_fetch_takes_the_first_variant_that_the_machine_can_run(
    store, fetch_on, gpus, stated, expected
):
    for name in reversed(VARIANTS):  # they finish in any order
        publish_variants(store, VARIANTS, only=name)
    assert fetch_on(gpus, **stated).variant == expected


@pytest.mark.parametrize(
    ("gpus", "stated", "message"),
    [
        ([A100.gpu], {}, "(?s)tp4 .*needs 4 GPUs, and this machine has 1.*tp2 .*hopper .*for H100"),
        ([A100.gpu] * 2, {"variant": "tp4"}, "needs 4 GPUs, and this machine has 2"),
        ([A100.gpu] * 2, {"variant": "tp3"}, "no variant 'tp3'. Did you mean"),
        ([], {}, "does not tell which.*--variant"),
    ],
)
def test_fetch_says_why_no_variant_fits(store, fetch_on, gpus, stated, message):
    publish_variants(store, VARIANTS)
    with pytest.raises(InputError, match=message):
        fetch_on(gpus, **stated)


def test_hidden_gpus_are_not_counted(store, fetch_on, monkeypatch):
    publish_variants(store, VARIANTS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert fetch_on([A100.gpu] * 8).variant == "tp2"


def test_an_earlier_release_is_taken_only_where_no_variant_fits(store, fetch_on, caplog):
    plain = publish(store, recipe={"tp_size": 1})
    publish_variants(store, VARIANTS)
    assert fetch_on([A100.gpu] * 8).variant == "tp4"
    assert fetch_on([A100.gpu]).id == plain.id
    assert "gets no more updates" in caplog.text


def test_the_latest_recipe_decides_the_order_and_a_promotion_keeps_it(store, fetch_on, run):
    plain = publish(store, recipe={"tp_size": 1})
    publish_variants(store, VARIANTS)
    reordered = publish_variants(store, {"tp2": (A100, 2), "tp4": (A100, 4)})
    run("promote", "llama", "prod")
    assert list(held(run, "prod").items()) == list(ids(reordered).items())
    assert fetch_on([A100.gpu] * 8, "llama@prod").variant == "tp2"

    publish(store, recipe={"tp_size": 1})
    assert fetch_on([A100.gpu] * 8).id == plain.id


def test_a_rollback_undoes_the_last_change_for_the_variants_that_it_moved(store, run):
    first = ids(publish_variants(store, VARIANTS))
    second = ids(publish_variants(store, VARIANTS, "two"))
    publish_variants(store, VARIANTS, "three", only="tp2")
    assert list(run("rollback", "llama", "--json")["variants"]) == ["tp2"]
    assert held(run) == second
    run("rollback", "llama", "--variant", "hopper")
    assert held(run) == second | {"hopper": first["hopper"]}
    run("rollback", "llama")
    assert held(run) == first


def test_a_rollback_holds_off_the_nightly_for_its_variant_alone(store, local, run):
    publish_variants(store, VARIANTS)
    publish_variants(store, VARIANTS, "two")
    run("rollback", "llama", "--variant", "tp2")
    outcomes = {}
    for name in ("tp2", "tp4"):
        new = publish(store, "three", variant=name, channel=None)
        outcomes[name] = local.advance(
            "llama", "latest", new, started_at=store.now(), scheduled=True
        )
    assert outcomes == {"tp2": "held", "tp4": "moved"}


def test_commands_name_the_variants_and_revoking_needs_one(store, run):
    releases = publish_variants(store, VARIANTS)
    assert "tp2 (tensorrt_llm 1.2.1 on A100-80GB)" in run("list")
    assert [move["variant"] for move in run("list", "--history", "--json")["history"]] == [
        *VARIANTS
    ]
    revoke = ("revoke", "llama@latest", "--reason", "slow")
    assert "Choose with --variant" in run(*revoke, expect=2)
    assert run(*revoke, "--variant", "tp2", "--json")["release"] == releases["tp2"].id


def test_gc_keeps_the_newest_of_each_variant(store, local):
    made = [publish(store, label, variant=v, channel=None) for v in "ab" for label in "12"]
    going = find_garbage(local, Retention(keep=1, days=0)).releases
    assert set(going) == {f"llama@{release.id}" for release in made[::2]}


def test_a_lost_catalog_comes_back_with_its_variants(store, run):
    releases = publish_variants(store, VARIANTS)
    store.backend.delete([layout.catalog("llama")])
    run("verify", "llama", "--repair")
    assert list(held(run).items()) == list(ids(releases).items())
