"""A result that was made is never made again because storing it failed."""

import os
import subprocess
import time

import pytest

from enginesmith.errors import TransientError
from enginesmith.store import StageOutput, open_store
from tests.support.releases import maker, python, read_files, write_files

FILES = {"rank0.engine": b"engine", "sub/config.json": b"{}"}


@pytest.fixture
def clock(monkeypatch):
    """Sleeping takes no time, and moves the monotonic clock."""
    slept, real = [], time.monotonic
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(slept))
    return lambda: sum(slept)


def break_uploads(store, broken):
    upload = store.backend.upload

    def unreliable(*arguments):
        if broken():
            raise TransientError("The store is out of reach.")
        return upload(*arguments)

    store.backend.upload = unreliable


@pytest.mark.integration
@pytest.mark.parametrize("fails", ["/parts/", "/records/", "/"])
def test_an_outage_of_minutes_is_waited_out(flaky, minio_location, monkeypatch, clock, fails):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    store, calls = open_store(minio_location), []

    def make(folder):
        flaky.fault = lambda request: "busy" if fails in request.path and clock() < 240 else None
        return maker(FILES, calls)(folder)

    record, ran = store.produce("engine", "k", make)
    assert (ran, len(calls)) == (True, 1)
    assert store.parts.verify(record.prefix, record.files) == []


def test_put_waits_out_an_outage_too(folder_location, tmp_path, clock):
    write_files(tmp_path / "model", FILES)
    store = open_store(folder_location)
    break_uploads(store, lambda: clock() < 240)
    record = store.put("source", "k", tmp_path / "model", StageOutput())
    assert read_files(store.materialize(record)) == FILES


@pytest.mark.parametrize("rebuild", [False, True])
def test_after_a_longer_outage_the_next_attempt_stores_the_same_folder(
    folder_location, home, clock, rebuild
):
    store, calls = open_store(folder_location), []

    def make(folder):
        maker(FILES, calls)(folder)
        return StageOutput({"seconds": 3600})

    break_uploads(store, lambda: True)
    for _ in range(2):
        with pytest.raises(TransientError):
            store.produce("engine", "k", make, rebuild=rebuild)
    store = open_store(folder_location)
    record, ran = store.produce("engine", "k", make, rebuild=rebuild)
    assert (ran, len(calls), record.meta) == (True, 1, {"seconds": 3600})
    assert read_files(store.materialize(record)) == FILES
    assert not list(home.glob("work/copies/*"))


@pytest.mark.parametrize("why", ["edited", "rebuild"])
def test_a_kept_folder_is_not_used_once_edited_or_for_a_rebuild(folder_location, home, clock, why):
    store = open_store(folder_location)
    break_uploads(store, lambda: True)
    with pytest.raises(TransientError):
        store.produce("engine", "k", maker({"rank0.engine": b"first"}))
    [kept] = home.glob("work/copies/**/rank0.engine")
    if why == "edited":
        os.truncate(kept, 2)
    store = open_store(folder_location)
    record, _ = store.produce("engine", "k", maker(FILES), rebuild=why == "rebuild")
    assert read_files(store.materialize(record)) == FILES


@pytest.mark.integration
def test_a_kill_during_the_upload_keeps_the_finished_folder(folder_location, request):
    script = """
import os, sys
from enginesmith.store import open_store
from tests.support.releases import maker
store = open_store(sys.argv[1])
store.backend.upload = lambda *_: os._exit(9)
store.produce("engine", "k", maker({"a": b"first"}))
"""
    killed = subprocess.run(python(script, folder_location), cwd=request.config.rootpath)
    assert killed.returncode == 9
    store = open_store(folder_location)
    record, _ = store.produce("engine", "k", maker({"a": b"made again"}))
    assert read_files(store.materialize(record)) == {"a": b"first"}
