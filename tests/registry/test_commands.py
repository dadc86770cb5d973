import re
import shutil
from pathlib import Path

import pytest

from enginesmith.store import open_store
from tests.support.cli import enginesmith
from tests.support.releases import H100, flip_a_byte, maker, publish


def test_a_releases_life_from_the_command_line(store, run):
    assert run("list", "--json") == {"releases": []}
    one = publish(store, "one")
    assert run("promote", "llama", "prod", "--json")["releases"][0]["outcome"] == "moved"
    two = publish(store, "two")
    assert "now points at" in run("promote", f"llama@{two.id[:12]}", "prod")
    assert run("rollback", "llama@prod", "--json")["release"] == one.id
    assert run("fetch", "llama@prod", "dest", "--json")["release"] == one.id
    assert "already holds" in run("fetch", "llama@prod", "dest")
    assert "llama@latest fails" in run("revoke", "llama@latest", "--reason", "bad \x1b[2J [red]")

    rows = run("list", "--json")["releases"]
    assert [(r["release"], r["channels"]) for r in rows] == [
        (two.id, ["latest"]),
        (one.id, ["prod"]),
    ]
    assert "latest, REVOKED" in run("list", "llama")
    assert "rollback (holds off scheduled runs)" in run("list", "--history")
    assert "bad \\x1b[2J [red]" in run("show", "llama")
    assert "\x1b" not in run("fetch", "llama", "dest", expect=2)

    assert run("verify", "--json")["passed"]
    flip_a_byte(store, one.files()["engine/rank0.engine"][0])
    assert "rank0.engine" in run("verify", "--json", expect=1)["releases"][0]["problems"][0]


def test_show_gives_provenance_and_compares(store, run):
    one, _ = (
        publish(
            store,
            str(size),
            sources={"model": {"revision": "abc"}},
            limits={"max_batch_size": size},
            timings={"build": {"wall_seconds": 61.5, "gpu_seconds": 123}},
        )
        for size in (8, 16)
    )
    lines = [line.split() for line in run("show", "llama").splitlines()]
    assert ["model.revision", "abc"] in lines
    assert ["build", "61.5", "123.0"] in lines
    compared = run("show", f"llama@{one.id}", "llama", "--json")
    assert compared["differences"] == ["limits.max_batch_size 8 -> 16"]
    assert compared["files"]["changed"] == ["adapters/support/weights.npy"]
    assert "8 -> 16" in run("show", f"llama@{one.id}", "llama")


def test_a_channel_with_several_targets(store, run):
    publish(store)
    manifest = publish(store, target=H100)
    assert len(run("promote", "llama", "prod", "--json")["releases"]) == 2
    assert "H100-80GB" in run("rollback", "llama@prod", expect=2)
    assert run("show", "llama@prod", "--gpu", "H100-80GB", "--json")["release"] == manifest.id


def test_gc_has_a_dry_run(store, run):
    manifest = publish(store, channel=None)
    everything = ("gc", "--keep", "0", "--keep-days", "0", "--grace-seconds", "0")
    assert run("gc", "--json")["bytes"] == 0
    assert run(*everything, "--dry-run", "--json")["releases"] == [f"llama@{manifest.id}"]
    assert manifest.id[:12] in run("list")
    assert manifest.id in run(*everything)
    assert "has no releases" in run("list")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fetch lama dest", "Did you mean 'llama'"),
        ("fetch llama@lastest dest", "Did you mean 'latest'"),
        ("fetch llama@abcdef dest", "no release abcdef"),
        ("fetch ../llama dest", "not a valid name"),
        ("fetch llama@ dest", "not a valid name"),
        ("fetch llama dest --serving-path models", "must start with /"),
        ("promote llama deadbeef", "looks like a release id"),
        ("rollback llama", "no earlier release"),
        ("rollback llama@abcdef", "Name the channel"),
        ("revoke llama --reason x", "say which release"),
        ("revoke llama@latest --reason=", "Give a --reason"),
        ("show llama --gpu A30", "no such target"),
        ("verify --repair", "which name"),
        ("gc --keep-days -1", "--keep-days"),
    ],
)
def test_bad_input_names_the_fix_and_changes_nothing(store, run, arguments, message):
    publish(store)
    before = store.backend.entries("")
    assert message in run(*arguments.split(), expect=2)
    assert store.backend.entries("") == before
    assert not Path("dest").exists()


def test_fetch_from_s3_imports_only_the_plain_install(minio_location, tmp_path):
    publish(open_store(minio_location), parts={"triton-template": {"llm/config.pbtxt": b""}})
    environment = {"ENGINESMITH_STORE": minio_location, "PYTHONPROFILEIMPORTTIME": "1"}
    result = enginesmith("fetch", "llama", tmp_path / "dest", env=environment)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "obstore" in imported
    assert not imported & {"torch", "prefect", "numpy", "transformers", "jinja2", "psutil"}


def test_a_store_written_in_format_1_stays_readable(store, run):
    shutil.copytree(Path(__file__).parent / "format-1", store.location)
    assert run("verify", "--json")["passed"]
    run("rollback", "llama")
    run("fetch", "llama", "dest", "--gpu", "A100-80GB", "--toolchain-version", "1.2.1")
    assert Path("dest/adapters/support/weights.npy").read_text() == "one"
    assert publish(store, "two", channel=None).created_by == "ci@builder"  # found, not made again


def test_list_shows_tp_also_from_a_catalog_that_does_not_hold_it(store, run):
    for tp_size in (1, 2):
        publish(store, str(tp_size), recipe={"tp_size": tp_size})
    catalog = store.backend.local_path("releases/llama/catalog.json")
    catalog.write_text(catalog.read_text().replace('"tp_size": 1', '"other": 1'))
    header, *rows = run("list").splitlines()
    assert [row[header.index(" TP ") + 1] for row in rows] == ["2", "1"]


def test_a_dry_run_of_gc_says_what_each_thing_is_and_its_size(store, run):
    store.produce("checkpoint", "k", maker({"rank0.safetensors": bytes(5000), "config.json": b""}))
    publish(store, channel=None)
    shown = run("gc", "--keep", "0", "--keep-days", "0", "--dry-run")
    assert re.search(r"checkpoint files +5\.0 kB .* rank0\.safetensors and 1 more", shown)
    assert re.search(r"engine files of llama +8 B .* rank0\.engine and 1 more", shown)


def test_show_sums_up_an_added_adapter_in_a_line(store, run):
    old = publish(store, "old", benchmark={"seconds": 1.23456, "tokens_per_second": 100.0001})
    publish(
        store,
        "new",
        adapters={"seconds": {"key": "ab" * 32}},
        inputs={"lora": {"seconds": {"dtype": "float16", "converter": 1}}},
        validation={"tolerance": {f"floor {n}": n / 7 for n in range(21)}},
        benchmark={"seconds": 2.34567, "tokens_per_second": 100.0002},
    )
    shown = run("show", f"llama@{old.id}", "llama")
    assert shown.split("differences\n")[1].split("\n\n")[0].splitlines() == [
        "  adapter seconds added",
        "  benchmark.seconds 1.23 -> 2.35",
        "  validation differs in 21 details, which --json lists",
    ]


def test_a_release_that_revalidation_found_wrong_is_marked_and_refused(local, run):
    good, wrong, newest = (publish(local.store, k, keys={"validation": k}) for k in "abc")
    assert local.record_verdict("llama", "b", "cpp repeats itself.") == [wrong.id]
    before = local.catalog("llama")
    local.record_verdict("llama", "b", "cpp repeats itself.")  # as every nightly run will
    assert local.catalog("llama") == before
    assert "cpp repeats itself" in run("promote", f"llama@{wrong.id}", "prod", expect=2)
    assert [wrong.id[:12] in row for row in run("list").splitlines() if "WRONG" in row] == [True]
    assert "JUDGED WRONG" in run("show", f"llama@{wrong.id}")
    assert local.rollback("llama", "latest", newest.id).id == good.id

    assert local.record_verdict("llama", "a", None) == []
    assert local.record_verdict("llama", "b", None) == [wrong.id]
    run("promote", f"llama@{wrong.id}", "prod")
    assert run("show", "llama@prod", "--json")["judged_wrong"] is None


def test_doctor_does_not_count_a_name_whose_first_build_is_under_way(store):
    from enginesmith.doctor.machine import _describe_store

    store.produce("engine", "k", maker({"a": b"a"}), name="mistral")
    publish(store)
    assert _describe_store(store.location).endswith("names published: 1")
