import errno
import os
import subprocess
import threading

import pytest

from enginesmith.errors import StageError, TransientError
from enginesmith.hashing import CHUNK_BYTES
from enginesmith.registry import Registry
from enginesmith.registry.verify import verify
from enginesmith.store import StageOutput, multipart, open_store
from tests.support.releases import maker, noise, publish, python, read_files, write_files
from tests.support.s3 import client_for

LARGE = {"rank0.engine": noise(CHUNK_BYTES + 7)}

# Dies at the Nth time that a publish makes something visible in a folder store.
KILLED_PUBLISH = """
import itertools, os, signal, sys
from enginesmith.store import open_store
from tests.support.releases import publish

for step in itertools.count(1):
    if not (child := os.fork()):
        renames = itertools.count(1)

        def die(event, _):
            if event == "os.rename" and next(renames) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die)
        publish(open_store(f"{sys.argv[1]}/{step}"))
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(code)
"""


@pytest.mark.integration
def test_a_kill_at_every_write_shows_nothing_partial_and_the_next_run_finishes(tmp_path, request):
    subprocess.run(python(KILLED_PUBLISH, tmp_path / "s"), check=True, cwd=request.config.rootpath)
    stores = list((tmp_path / "s").iterdir())
    assert len(stores) > 15
    for folder in stores:
        registry = Registry(open_store(str(folder)))
        listed = [("llama", release.id) for release in registry.catalog("llama").releases]
        assert not any(finding.problems for finding in verify(registry, listed))
        manifest = publish(registry.store)
        assert [release.id for release in registry.catalog("llama").releases] == [manifest.id]
        assert registry.current("llama", "latest", manifest.target).id == manifest.id


def test_a_kill_in_the_middle_of_an_upload_leaves_no_record(flaky, minio_location, tmp_path):
    write_files(tmp_path / "engine", LARGE)
    script = """
import pathlib, sys
from enginesmith.store import StageOutput, open_store
open_store(sys.argv[1]).put("engine", "k", pathlib.Path(sys.argv[2]), StageOutput())
"""
    sending, killed = threading.Event(), threading.Event()

    def stall(request):
        if "partNumber=2" in request.path:
            sending.set()
            killed.wait(120)

    flaky.fault = stall
    with subprocess.Popen(python(script, minio_location, tmp_path / "engine")) as run:
        assert sending.wait(120)
        run.kill()
    killed.set()
    store = open_store(minio_location)
    assert store.lookup("engine", "k") is None
    record = store.put("engine", "k", tmp_path / "engine", StageOutput())
    assert store.parts.verify(record.prefix, record.files) == []


def test_gc_aborts_only_uploads_that_were_abandoned_long_ago(moto, moto_location, monkeypatch):
    client, bucket = client_for(moto), moto_location.split("/")[2]
    for key in ("team/engines/cache/parts/x/rank0", "another team/file"):
        client.create_multipart_upload(Bucket=bucket, Key=key)
    backend = open_store(moto_location).backend
    started = client.list_multipart_uploads(Bucket=bucket)["Uploads"][0]["Initiated"].timestamp()
    for hours, left in [(1, 2), (25, 1)]:
        monkeypatch.setattr(backend, "now", lambda hours=hours: started + 3600 * hours)
        backend.drop_abandoned_uploads()
        assert len(client.list_multipart_uploads(Bucket=bucket)["Uploads"]) == left


def test_a_full_disk_is_named_and_leaves_nothing(folder_location, home):
    def fill(folder):
        write_files(folder, {"rank0": b"half"})
        with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
            full.write(b"rest")

    store = open_store(folder_location)
    with pytest.raises(StageError, match=r"No space left.*Free some space"):
        store.produce("engine", "k", fill)
    assert store.lookup("engine", "k") is None
    assert not list((home / "work/scratch").iterdir())


def test_a_folder_store_that_fills_up_keeps_what_it_had(folder_location, monkeypatch):
    store = open_store(folder_location)
    old, _ = store.produce("engine", "k", maker({"a": b"old"}))

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StageError, match="No space left"):
        store.produce("engine", "k", maker({"a": b"new"}), rebuild=True)
    assert store.lookup("engine", "k") == old
    assert store.backend.entries(".incoming/") == []


def test_a_full_bucket_is_not_transient_and_its_upload_is_aborted(flaky, minio_location):
    flaky.spoil("full", "PUT", "partNumber=2")
    store = open_store(minio_location)
    with pytest.raises(StageError, match="enginesmith gc") as raised:
        store.produce("engine", "k", maker(LARGE))
    assert not isinstance(raised.value, TransientError)
    assert store.lookup("engine", "k") is None
    assert any(method == "DELETE" and "uploadId" in path for method, path, _ in flaky.requests)


@pytest.mark.parametrize(
    ("fault", "method", "path_part"),
    [
        ("busy", "PUT", "partNumber=1"),
        ("lose-answer", "PUT", "partNumber=2"),
        ("lose-answer", "POST", "uploadId"),
        ("lose-answer", "PUT", "/leases/"),
        ("lose-answer", "PUT", "/records/"),
        ("lose-answer", "PUT", "catalog.json"),
        ("cut", "GET", "/manifests/"),
    ],
)
def test_a_passing_fault_changes_nothing(flaky, minio_location, fault, method, path_part):
    flaky.spoil(fault, method, path_part, times=1)
    registry = Registry(open_store(minio_location))
    large = "part" in path_part or "upload" in path_part
    manifest = publish(registry.store, parts={"engine": LARGE} if large else None)
    assert [finding.problems for finding in verify(registry, [("llama", manifest.id)])] == [[]]
    catalog = registry.catalog("llama")
    assert len(catalog.releases) == len(catalog.channels["latest"][0].history) == 1


def test_an_outage_is_transient_and_is_not_taken_for_damage(
    flaky, minio_location, tmp_path, monkeypatch
):
    record, _ = open_store(minio_location).produce("engine", "k", maker({"a": b"data"}))
    monkeypatch.setenv("ENGINESMITH_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    store = open_store(minio_location)
    flaky.spoil("busy", "GET", "/parts/")
    with pytest.raises(TransientError, match="SlowDown"):
        store.materialize(record)
    flaky.heal()
    assert store.lookup("engine", "k") == record
    assert read_files(store.materialize(record)) == {"a": b"data"}


def test_a_large_file_is_copied_to_a_second_name_by_the_server(flaky, minio_location, monkeypatch):
    monkeypatch.setattr(multipart, "_COPY_PART_BYTES", 8 << 20)
    registry = Registry(open_store(minio_location))
    publish(registry.store, parts={"engine": LARGE})
    flaky.requests.clear()
    manifest = publish(registry.store, name="second", parts={"engine": LARGE})
    assert sum(size for _, _, size in flaky.requests) < 100_000
    assert [finding.problems for finding in verify(registry, [("second", manifest.id)])] == [[]]
