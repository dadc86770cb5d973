import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from enginesmith.errors import InputError, IntegrityError, StageError
from enginesmith.hashing import CHUNK_BYTES, digest_file
from enginesmith.store import StageOutput, layout, open_store
from tests.support.releases import flip_a_byte, maker, noise, read_files, write_files

FILES = {"rank0.engine": noise(2 << 20), "sub folder/é+%.json": b"{}", "empty": b""}


@pytest.fixture
def store(store_location):
    return open_store(store_location)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_a_key_is_made_once_and_another_machine_gets_its_files(store, tmp_path, monkeypatch):
    calls = []
    assert store.lookup("engine", "k") is None
    record, ran = store.produce("engine", "k", maker(FILES, calls))
    assert ran
    assert not calls[0].exists()
    stored = {entry.key for entry in store.backend.entries(layout.PRIVATE_PARTS)}
    assert stored == {f"cache/parts/{record.content}/{name}" for name in FILES}

    monkeypatch.setenv("ENGINESMITH_HOME", str(tmp_path / "elsewhere"))
    other = open_store(store.location)
    assert other.produce("engine", "k", maker(FILES, calls)) == (record, False)
    assert len(calls) == 1
    assert read_files(other.materialize(record)) == FILES


def test_the_first_record_stays_unless_replaced(store):
    first = store.put("verdict", "k", None, StageOutput({"passed": (1, 2)}))
    assert first.meta == {"passed": [1, 2]}
    assert store.put("verdict", "k", None, StageOutput({"passed": 0})) == first
    store.put("verdict", "k", None, StageOutput({"passed": 0}), replace=True)
    assert store.lookup("verdict", "k").meta == {"passed": 0}
    assert read_files(store.materialize(first)) == {}


def test_a_rebuild_replaces_the_record_and_overwrites_no_file(store):
    old, _ = store.produce("engine", "k", maker({"a": b"old"}))
    new, ran = store.produce("engine", "k", maker({"a": b"new"}), rebuild=True)
    assert ran
    assert store.lookup("engine", "k") == new
    assert store.backend.read(f"{old.prefix}a").data == b"old"


def test_a_failed_stage_leaves_no_record_and_frees_its_lease(store):
    def fail(folder):
        write_files(folder, FILES)
        raise StageError("no")

    with pytest.raises(StageError):
        store.produce("engine", "k", fail)
    assert store.backend.entries("cache/") == []
    assert store.produce("engine", "k", maker(FILES))[1]


DAMAGE = {
    "flipped": lambda store, record: flip_a_byte(store, f"{record.prefix}rank0.engine"),
    "truncated": lambda store, record: store.backend.write(f"{record.prefix}rank0.engine", b"x"),
    "deleted": lambda store, record: store.backend.delete([f"{record.prefix}empty"]),
    "record": lambda store, _: store.backend.write(layout.record("engine", "k"), b'{"format_ver'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_entry_is_a_miss_and_is_made_again(store, damage):
    record, _ = store.produce("engine", "k", maker(FILES))
    DAMAGE[damage](store, record)
    assert store.lookup("engine", "k") is None
    healed, ran = store.produce("engine", "k", maker(FILES))
    assert ran
    assert store.lookup("engine", "k") == healed
    assert store.parts.verify(record.prefix, record.files) == []


def test_silent_rot_stops_being_a_hit_once_a_read_finds_it(folder_location, tmp_path, monkeypatch):
    store = open_store(folder_location)
    record, _ = store.produce("engine", "k", maker(FILES))
    path = store.backend.local_path(f"{record.prefix}rank0.engine")
    stat = path.stat()
    flip_a_byte(store, f"{record.prefix}rank0.engine")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    monkeypatch.setenv("ENGINESMITH_HOME", str(tmp_path / "elsewhere"))
    other = open_store(folder_location)
    assert other.lookup("engine", "k") == record
    with pytest.raises(IntegrityError, match=r"rank0\.engine"):
        other.materialize(record)
    assert store.produce("engine", "k", maker(FILES))[1]
    assert read_files(other.materialize(record)) == FILES


def test_a_damaged_local_copy_is_downloaded_again(minio_location):
    store = open_store(minio_location)
    record, _ = store.produce("engine", "k", maker(FILES))
    folder = store.materialize(record)
    (folder / "rank0.engine").chmod(0o644)
    write_files(folder, {"rank0.engine": noise(2 << 20, seed=1), "stray": b""})
    assert read_files(store.materialize(record)) == FILES


def test_a_newer_format_is_refused_and_never_overwritten(store):
    newer = json.dumps({"format_version": 2}).encode()
    store.backend.write(layout.record("engine", "k"), newer)
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        store.produce("engine", "k", maker(FILES), rebuild=True)
    assert store.backend.read(layout.record("engine", "k")).data == newer


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_editing_a_users_file_later_cannot_corrupt_the_store(store, tmp_path, link):
    users = tmp_path / "weights"
    users.write_bytes(FILES["rank0.engine"])

    def make(folder):
        link(users, folder / "weights")
        return StageOutput()

    record, _ = store.produce("source", "k", make)
    assert users.stat().st_mode & 0o200
    users.write_bytes(b"edited")
    assert read_files(store.materialize(record)) == {"weights": FILES["rank0.engine"]}


def test_a_file_that_changed_after_hashing_is_refused(store, tmp_path):
    write_files(tmp_path / "model", FILES)
    digests = {"rank0.engine": digest_file(tmp_path / "model/rank0.engine")}
    write_files(tmp_path / "model", {"rank0.engine": noise(2 << 20, seed=1)})
    with pytest.raises(StageError, match="changed after it was hashed"):
        store.put("source", "k", tmp_path / "model", StageOutput(digests=digests))
    assert store.lookup("source", "k") is None


def test_a_caller_can_veto_what_was_read_before_it_is_recorded(folder_location, tmp_path):
    @contextmanager
    def edited_meanwhile():
        yield
        raise StageError("edited")

    store = open_store(folder_location)
    write_files(tmp_path / "model", FILES)
    with pytest.raises(StageError, match="edited"):
        store.put("source", "k", tmp_path / "model", StageOutput(), reading=edited_meanwhile())
    assert store.lookup("source", "k") is None


def test_an_engine_that_links_its_checkpoint_is_neither_read_nor_copied(folder_location):
    store = open_store(folder_location)
    checkpoint, _ = store.produce("checkpoint", "k", maker({"rank0": noise(8 << 20)}))
    before = bytes_read()
    source = store.materialize(checkpoint) / "rank0"

    def build(folder):
        os.link(source, folder / "rank0")
        return StageOutput()

    engine, _ = store.produce("engine", "k", build, name="llama")
    assert (store.materialize(engine) / "rank0").samefile(source)
    assert store.lookup("checkpoint", "k") == checkpoint
    assert bytes_read() - before < 1 << 20


@pytest.mark.parametrize("kind", ["folder", "minio"])  # moto's own reads would be counted
@pytest.mark.integration
def test_a_large_file_is_read_once_from_making_to_using(kind, request, tmp_path, monkeypatch):
    store = open_store(request.getfixturevalue(f"{kind}_location"))
    files = {"rank0.engine": noise(2 * CHUNK_BYTES + 5)}
    before = bytes_read()
    record, _ = store.produce("engine", "k", maker(files))
    folder = store.materialize(record)
    assert bytes_read() - before < 1.5 * record.size
    assert record.files["rank0.engine"] == digest_file(folder / "rank0.engine")
    monkeypatch.setenv("ENGINESMITH_HOME", str(tmp_path / "elsewhere"))
    assert read_files(open_store(store.location).materialize(record)) == files


def test_the_work_area_drops_what_was_used_longest_ago_but_nothing_in_use(
    minio_location, monkeypatch
):
    monkeypatch.setenv("ENGINESMITH_WORK_AREA_GB", "0.0025")
    store, other = open_store(minio_location), open_store(minio_location)
    with store.pins():
        record, _ = store.produce("engine", "k", maker({"a": noise(1_000_000)}))
        oldest = store.materialize(record)
        folders = [other.local_folder(n, maker({"a": noise(1_000_000)})) for n in ("b", "c")]
        assert other.trim_work_area() == 1_000_000
        assert [folder.exists() for folder in (oldest, *folders)] == [True, False, True]
    other.local_folder("d", maker({"a": noise(1_000_000)}))
    other.trim_work_area()
    assert not oldest.exists()


def test_an_interrupted_local_folder_is_absent_and_resumes(folder_location):
    store = open_store(folder_location)

    def interrupted(folder):
        write_files(folder, {"first": b"1"})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.local_folder("model", interrupted)
    folder = store.local_folder("model", maker({"second": b"2"}))
    assert read_files(folder) == {"first": b"1", "second": b"2"}
    assert store.local_folder("model", interrupted) == folder


@pytest.mark.parametrize("location", ["", "s3://", "s3://b/../x", "gs://b", "s3:/b", __file__])
def test_a_bad_location_is_refused(location):
    with pytest.raises(InputError, match="s3://bucket/prefix"):
        open_store(location)


def test_a_missing_bucket_and_wrong_keys_are_bad_input(minio_location, monkeypatch):
    with pytest.raises(InputError, match="Create the bucket"):
        open_store("s3://no-such-bucket").lookup("engine", "k")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY"):
        open_store(minio_location).lookup("engine", "k")
