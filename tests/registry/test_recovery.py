"""Lost, stale and damaged catalogs, folders that are no store, and stores that are full."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from enginesmith.errors import InputError, IntegrityError, StageError, TransientError
from tests.support.releases import flip_a_byte, maker, noise, publish, read_files, write_files

GC_ALL = ("gc", "--keep", "0", "--keep-days", "0", "--grace-seconds", "0")


def catalogs(store):
    return list(Path(store.location, "releases/llama").glob("catalog*"))


def parts(store):
    return {e.key for e in store.backend.entries("releases/llama/") if "/catalog" not in e.key}


@pytest.fixture(params=["deleted", "stale", "deleted with its copy", "stale with its copy"])
def loss(request, store, run):
    """Three releases, of which the first is revoked and the second in prod. Then the loss."""
    first = publish(store, "1")
    backup = {path: path.read_bytes() for path in catalogs(store)}
    releases = [first, publish(store, "2", channel="prod"), publish(store, "3")]
    run("revoke", f"llama@{first.id}", "--reason", "leaks prompts")
    for path, data in backup.items():
        if path.name == "catalog.json" or "copy" in request.param:
            path.write_bytes(data) if "stale" in request.param else path.unlink()
    return request.param, releases


def test_a_loss_never_revives_a_revoked_release(store, run, loss):
    how, (revoked, *_) = loss
    refusal, status = ("--repair", 1) if how == "deleted with its copy" else ("leaks prompts", 2)
    assert refusal in run("fetch", f"llama@{revoked.id}", "dest", expect=status)
    assert refusal in run("promote", f"llama@{revoked.id}", "prod", expect=status)
    with pytest.raises((InputError, IntegrityError), match=refusal):
        publish(store, "1")


def test_a_loss_is_found_spared_by_gc_and_repaired(store, run, loss):
    how, releases = loss
    before = parts(store)
    assert "verify llama --repair" in run("verify", expect=1)
    assert "Leaving 'llama' alone" in run(*GC_ALL)
    assert parts(store) == before

    assert run("verify", "llama", "--repair", "--json")["repaired"]
    assert not run("verify", "llama", "--repair", "--json")["repaired"]
    rows = run("list", "--json")["releases"][::-1]
    assert [(row["release"], bool(row["revoked"])) for row in rows] == [
        (release.id, release is releases[0]) for release in releases
    ]
    if "copy" not in how:
        assert [row["channels"] for row in rows] == [[], ["prod"], ["latest"]]


@pytest.mark.parametrize("loss", ["deleted", "stale"], indirect=True)
def test_channels_and_the_next_build_go_on_from_the_truth(store, run, loss):
    assert run("fetch", "llama@prod", "dest", "--json")["release"] == loss[1][1].id
    publish(store, "4")
    assert len(run("verify", "--json")["releases"]) == 3


def test_a_revocation_outlives_damage_to_its_own_file(store, local, run):
    revoked = publish(store)
    backup = {path: path.read_bytes() for path in catalogs(store)}
    local.revoke("llama", revoked.id, "leaks prompts")
    file = Path(store.location, f"releases/llama/revocations/{revoked.id}.json")
    file.unlink()
    assert "lost its file" in run("verify", "--json", expect=1)["catalogs"]["llama"][0]
    run("verify", "llama", "--repair")
    os.truncate(file, 9)
    for path, data in backup.items():
        path.write_bytes(data)
    assert "was revoked" in run("fetch", "llama", "dest", expect=2)


def test_restoring_one_backup_after_another_undoes_no_later_decision(store, run):
    publish(store, "1")
    early = {path: path.read_bytes() for path in catalogs(store)}
    publish(store, "2")
    catalog = Path(store.location, "releases/llama/catalog.json")
    later = catalog.read_bytes()
    for path, data in early.items():
        path.write_bytes(data)
    newest = publish(store, "3")
    catalog.write_bytes(later)
    assert run("fetch", "llama", "dest", "--json")["release"] == newest.id


def test_a_verdict_outlives_the_catalog(store, local, run):
    publish(store, keys={"validation": "k"})
    local.record_verdict("llama", "k", "cpp repeats itself.")
    Path(store.location, "releases/llama/catalog.json").unlink()
    assert "repeats itself" in run("promote", "llama", "prod", expect=2)


def test_a_stale_catalog_does_not_bring_back_what_gc_removed(store, run):
    publish(store, "old", channel=None)
    kept = publish(store, "kept")
    catalog = Path(store.location, "releases/llama/catalog.json")
    backup = catalog.read_bytes()
    run(*GC_ALL)
    catalog.write_bytes(backup)
    assert [row["release"] for row in run("verify", "--json")["releases"]] == [kept.id]


def test_an_interrupted_gc_is_not_taken_for_a_loss(store, local, run, monkeypatch):
    old = publish(store, "old", channel=None)
    publish(store, "kept")

    def outage(*_):
        raise TransientError("The store is out of reach.")

    with monkeypatch.context() as patch:
        patch.setattr(type(store.backend), "delete", outage)
        run(*GC_ALL, expect=1)
    assert len(run("verify", "--json")["releases"]) == 1
    assert run(*GC_ALL, "--json")["releases"] == [f"llama@{old.id}"]


@pytest.mark.parametrize("damage", ["no manifests", "unlisted and damaged"])
def test_gc_keeps_the_files_of_a_release_that_it_cannot_read(store, run, damage):
    publish(store, "1")
    backup = {path: path.read_bytes() for path in catalogs(store)}
    newer = publish(store, "2")
    if damage == "no manifests":
        shutil.rmtree(Path(store.location, "releases/llama/manifests"))
    else:
        flip_a_byte(store, f"releases/llama/manifests/{newer.id}.json")
        for path, data in backup.items():
            path.write_bytes(data)
    before = parts(store)
    run(*GC_ALL)
    assert parts(store) == before
    run("verify", expect=1)


def test_one_damaged_catalog_hides_no_other_name(store, run):
    for name in ("alpaca", "llama", "mistral"):
        publish(store, name=name)
    os.truncate(Path(store.location, "releases/llama/catalog.json"), 20)
    listed, verified = (run(command, "--json", expect=1) for command in ("list", "verify"))
    for document in (listed, verified):
        assert [row["name"] for row in document["releases"]] == ["alpaca", "mistral"]
    assert list(listed["damaged"]) == list(verified["catalogs"]) == ["llama"]


STRANGERS = {
    "pins/cat.json": b"{}",
    "leases/flat.json": b"{}",
    "cache/records/vinyl/list.txt": b"mine",
    "cache/parts/wheel/drawing.svg": b"mine",
    "releases/v1/parts/list/bolts.csv": b"mine",
    "releases/llama/manifests/notes.txt": b"mine",
    ".incoming/letter": b"mine",
}


def write_old_files(folder, files):
    write_files(folder, files)
    for name in files:
        os.utime(folder / name, (0, 0))


@pytest.mark.parametrize("command", [GC_ALL, (*GC_ALL, "--dry-run"), ("verify",)])
@pytest.mark.parametrize("files", [STRANGERS, {}])
def test_what_is_no_store_is_refused_and_left_as_it_is(store, run, command, files):
    write_old_files(Path(store.location), files)
    assert "not an enginesmith store" in run(*command, expect=2)
    assert read_files(Path(store.location)) == files
    assert Path(store.location).exists() == bool(files)


def test_gc_leaves_other_peoples_files_in_a_real_store(store, run):
    publish(store)
    write_old_files(Path(store.location), STRANGERS)
    run(*GC_ALL)
    assert read_files(Path(store.location)).items() >= STRANGERS.items()


def test_a_store_from_before_the_mark_is_collected(store, run):
    shutil.copytree(Path(__file__).parent / "format-1", store.location)
    assert not run(*GC_ALL, "--json")["left_alone"]
    assert Path(store.location, "enginesmith-store.json").exists()


@pytest.fixture
def fill_up(store, monkeypatch):
    """From then on the store's disk refuses every write, until something is deleted."""

    def used():
        return sum(entry.size for entry in store.backend.entries(""))

    def fill_up():
        limit, real_open = used(), Path.open

        def limited(path, mode="r", *arguments, **options):
            if "w" in mode and path.is_relative_to(store.location) and used() >= limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            return real_open(path, mode, *arguments, **options)

        monkeypatch.setattr(Path, "open", limited)

    return fill_up


def test_gc_and_verify_work_on_a_full_store(store, run, fill_up):
    old = publish(store, "old", channel=None, parts={"draft": {"rank0.engine": noise(100_000)}})
    kept = publish(store, "kept")
    fill_up()
    assert run("verify", "--json")["passed"]
    assert "Lower --keep" in run("gc", expect=1)
    removed = run(*GC_ALL, "--json")
    assert (removed["releases"], removed["bytes"] > 100_000) == ([f"llama@{old.id}"], True)
    assert [row["release"] for row in run("verify", "--json")["releases"]] == [kept.id]


def test_a_build_into_a_full_store_names_it_and_keeps_its_work(store, monkeypatch, home):
    def full(source, destination):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(source), None, str(destination))

    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", full)
        patch.setattr(shutil, "copyfile", full)
        with pytest.raises(StageError, match="enginesmith gc") as raised:
            store.produce("engine", "k", maker({"a": b"a"}, calls))
    assert store.location in str(raised.value)
    assert str(home) not in str(raised.value)
    store.produce("engine", "k", maker({"a": b"a"}, calls))
    assert len(calls) == 1
