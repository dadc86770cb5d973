import hashlib
import json
import os
import resource
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import enginesmith
from enginesmith.errors import InputError, IntegrityError, TransientError
from enginesmith.hashing import CHUNK_BYTES
from enginesmith.registry import Registry
from enginesmith.registry.catalog import Release
from enginesmith.registry.manifest import read_fetched
from enginesmith.serving.paths import path_parameter
from enginesmith.store import layout, open_store
from tests.support.releases import flip_a_byte, noise, publish, python, read_files, write_files

LARGE = {"engine": {"rank0.engine": noise(2 * CHUNK_BYTES + 9)}}
TRITON = {"triton-template": {"llm/config.pbtxt": path_parameter("path", "engine").encode()}}
FETCH = "import enginesmith, sys; enginesmith.fetch('llama', sys.argv[1], store=sys.argv[2])"


@pytest.fixture(params=["renamed", "in place"])
def dest(request, tmp_path, monkeypatch):
    """The current folder cannot be renamed away, and so is treated like a mount point."""
    path = tmp_path / "models" / "my model"
    if request.param == "in place":
        (path / "lost+found").mkdir(parents=True)
        monkeypatch.chdir(path)
    return path


def fetch(store, dest, reference="llama", **options):
    return enginesmith.fetch(reference, dest, store=store.location, **options)


def visible(dest):
    files = read_files(dest) if (dest / "manifest.json").exists() else {}
    return {name: data for name, data in files.items() if not name.startswith(".")}


def adapter(dest):
    return (dest / "adapters/support/weights.npy").read_bytes()


def test_fetch_then_update_moves_only_what_changed(store_location, dest):
    store = open_store(store_location)
    first = publish(store, "one", parts={"": {"report.html": b""}, "draft": {"a": b"a"}})
    assert fetch(store, dest).bytes_moved == first.size
    assert visible(dest) == {
        "manifest.json": first.encode(),
        "report.html": b"",
        "draft/a": b"a",
        "engine/rank0.engine": b"engine",
        "engine/config.json": b"{}",
        "adapters/support/weights.npy": b"one",
    }
    again = fetch(store, dest)
    assert (again.bytes_moved, again.changed) == (0, False)

    second = publish(store, "second")
    assert fetch(store, dest).bytes_moved == len("second")
    assert read_fetched(dest).id == second.id
    assert not os.path.lexists(dest / "draft")
    assert [entry.name for entry in dest.parent.iterdir()] == [dest.name]
    assert len(list(dest.glob(".enginesmith/release-*"))) <= 1
    fetch(store, dest, f"llama@{first.id[:8]}")
    assert adapter(dest) == b"one"


def test_edits_in_dest_never_reach_the_store_and_are_undone(store, dest):
    manifest = publish(store, parts={"engine": {"rank0.engine": noise(2 << 20)}})
    fetch(store, dest)
    clean = visible(dest)
    write_files(dest, {"engine/rank0.engine": noise(2 << 20, 1), "engine/rank9.engine": b""})
    assert fetch(store, dest).bytes_moved == 2 << 20
    assert visible(dest) == clean
    (dest / "manifest.json").write_text("{")
    assert fetch(store, dest).manifest.id == read_fetched(dest).id == manifest.id


def test_a_users_files_beside_the_release_survive_an_update(store, dest):
    publish(store, "one")
    fetch(store, dest)
    write_files(dest, {"notes/today.txt": b"mine"})
    publish(store, "two")
    fetch(store, dest)
    assert (dest / "notes/today.txt").read_bytes() == b"mine"
    publish(store, "three", parts={"notes": {"a": b"theirs"}})
    with pytest.raises(InputError, match="notes is not fetched"):
        fetch(store, dest)
    assert adapter(dest) == b"two"


def test_a_folder_that_is_not_a_release_is_never_replaced(store, dest):
    publish(store)
    files = {"manifest.json": b'{"name": "a web app"}', "thesis.tex": b"years"}
    write_files(dest, files)
    for target in (dest, dest / "thesis.tex", dest / "thesis.tex/below"):
        with pytest.raises(InputError):
            fetch(store, target)
    assert read_files(dest) == files


def test_a_fetched_folder_that_becomes_a_mount_point_is_updated(store, tmp_path, monkeypatch):
    publish(store, "one", parts={"draft": {"a": b"a"}})
    dest = fetch(store, tmp_path / "dest").path
    inode = dest.stat().st_ino
    monkeypatch.chdir(dest)
    publish(store, "two")
    assert fetch(store, dest).bytes_moved == 3
    assert (adapter(dest), dest.stat().st_ino) == (b"two", inode)
    assert not os.path.lexists(dest / "draft")


def test_an_update_works_where_folders_cannot_be_exchanged(store, tmp_path, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *_, **__: None)
    publish(store, "one")
    dest = fetch(store, tmp_path / "dest").path
    publish(store, "two")
    fetch(store, dest)
    assert adapter(dest) == b"two"

    (tmp_path / ".dest.fetching").mkdir()
    dest.rename(
        tmp_path / ".dest.fetching/staged.old"
    )  # as a kill between the two renames leaves it
    assert fetch(store, dest).bytes_moved == 0


def test_fetch_needs_no_home_folder(store, tmp_path, monkeypatch):
    manifest = publish(store)
    monkeypatch.delenv("ENGINESMITH_HOME")
    monkeypatch.setenv("ENGINESMITH_STORE", store.location)
    monkeypatch.setattr("pathlib.Path.home", lambda: pytest.fail("asked for the home folder"))
    assert enginesmith.fetch("llama", tmp_path / "dest").manifest.id == manifest.id


def test_a_corrupt_release_leaves_dest_as_it_was(store_location, dest):
    store = open_store(store_location)
    publish(store, "one")
    fetch(store, dest)
    before = read_files(dest)
    flip_a_byte(store, publish(store, "two").files()["adapters/support/weights.npy"][0])
    with pytest.raises(IntegrityError, match=r"weights\.npy does not match"):
        fetch(store, dest, allow_stale=True)
    assert read_files(dest) == before
    assert [entry.name for entry in dest.parent.iterdir()] == [dest.name]


def test_triton_is_rendered_for_where_it_will_be_served(store, dest):
    publish(store, parts=TRITON)
    fetch(store, dest)
    assert f'"{dest}/engine"' in (dest / "triton/llm/config.pbtxt").read_text()
    moved = fetch(store, dest, serving_path="/models/llama")
    assert (moved.changed, moved.bytes_moved) == (True, 0)
    assert '"/models/llama/engine"' in (dest / "triton/llm/config.pbtxt").read_text()


@pytest.mark.parametrize(
    ("folder", "part_id", "file"),
    [
        ("engine", None, "../../escaped"),
        ("..", None, "escaped"),
        ("", None, "{tmp}/escaped"),
        ("", None, "manifest.json"),
        ("", None, "adapters/support/weights.npy/below"),
        (".enginesmith", None, "current"),
        ("engine", "../../../cache/parts/x", "escaped"),
    ],
)
def test_a_manifest_with_a_bad_path_is_refused(store, tmp_path, folder, part_id, file):
    good = publish(store)
    fields = json.loads(good.encode())
    engine = fields["parts"].pop("engine")
    files = {file.format(tmp=tmp_path): engine["files"]["config.json"]}
    fields["parts"][folder] = {"id": part_id or engine["id"], "files": files}
    data = json.dumps(fields).encode()
    release = Release.of(good).model_copy(update={"id": hashlib.sha256(data).hexdigest()})
    store.backend.write(layout.manifest("llama", release.id), data)
    Registry(store).change("llama", lambda catalog: catalog.releases.append(release))
    before = set(tmp_path.rglob("*"))
    with pytest.raises(IntegrityError, match="damaged"):
        fetch(store, tmp_path / "dest", f"llama@{release.id}")
    assert set(tmp_path.rglob("*")) == before


def test_a_revoked_release_is_refused_even_if_dest_has_it(store, dest):
    manifest = publish(store)
    fetch(store, dest)
    Registry(store).revoke("llama", manifest.id, "leaks prompts")
    with pytest.raises(InputError, match="leaks prompts"):
        fetch(store, dest, allow_stale=True)


@pytest.mark.integration
def test_replicas_fetching_at_once_download_once(store, dest):
    manifest = publish(store, parts=LARGE)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: fetch(store, dest), range(6)))
    assert sorted(result.bytes_moved for result in results) == [0] * 5 + [manifest.size]


# Updates DEST from one release to the other, and dies at a later change to the disk each time.
KILLED_UPDATE = """
import itertools, os, pathlib, signal, sys
from enginesmith import fetch

dest, store, old, new = pathlib.Path(sys.argv[1]), *sys.argv[2:]
CHANGES = {"os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir"}
for step in itertools.count(1):
    fetch(f"llama@{old}", dest, store=store)
    if not (child := os.fork()):
        changes = itertools.count(1)

        def die(event, _):
            if event in CHANGES and next(changes) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(die)
        fetch(f"llama@{new}", dest, store=store)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    paths = ("engine/rank0.engine", "adapters/support/weights.npy")
    print(*((dest / path).read_text() for path in paths), (dest / "draft").exists())
    if code != -signal.SIGKILL:
        sys.exit(code)
"""


@pytest.mark.integration
def test_a_kill_at_any_step_leaves_the_old_release_or_the_new(store, dest):
    old = publish(store, "old")
    new = publish(store, "new", parts={"engine": {"rank0.engine": b"new"}, "draft": {"a": b"a"}})
    command = python(KILLED_UPDATE, dest, store.location, old.id, new.id)
    seen = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert set(seen.splitlines()) == {"engine old False", "new new True"}
    assert len(seen.splitlines()) > 15


def test_a_killed_fetch_shows_nothing_and_resumes(flaky, minio_location, dest):
    store = open_store(minio_location)
    manifest = publish(store, parts=LARGE)
    killed = threading.Event()
    first_chunk = LARGE["engine"]["rank0.engine"][:CHUNK_BYTES]

    def stall(request):
        if request.headers.get("Range", "").startswith(f"bytes={CHUNK_BYTES}-"):
            killed.wait(120)

    def has_first_chunk():
        parts = dest.parent.glob("**/downloads/*")
        return any(part.read_bytes().startswith(first_chunk) for part in parts)

    flaky.fault = stall
    with subprocess.Popen(python(FETCH, dest, minio_location)) as run:
        while run.poll() is None and not has_first_chunk():
            killed.wait(0.3)
        run.kill()
    killed.set()
    assert visible(dest) == {}
    assert CHUNK_BYTES <= fetch(store, dest).bytes_moved <= manifest.size - CHUNK_BYTES
    assert (dest / "engine/rank0.engine").read_bytes() == LARGE["engine"]["rank0.engine"]


@pytest.mark.parametrize(("fault", "times"), [("cut", 5), ("busy", 2), ("garble", 1)])
def test_fetch_rides_out_a_bad_network(flaky, minio_location, tmp_path, fault, times):
    store = open_store(minio_location)
    engine = noise(CHUNK_BYTES)
    publish(store, parts={"engine": {"rank0.engine": engine}})
    flaky.spoil(fault, "GET", "rank0.engine", times)
    fetched = fetch(store, tmp_path / "dest")
    assert (fetched.path / "engine/rank0.engine").read_bytes() == engine


def test_a_disk_that_takes_no_more_keeps_the_old_release(store, dest):
    publish(store, "one")
    fetch(store, dest)
    publish(store, "two", parts={"engine": {"rank0.engine": noise(2 << 20)}})
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (1 << 20,) * 2); "
    run = subprocess.run(python(limit + FETCH, dest, store.location), capture_output=True)
    assert b"Free some space" in run.stderr
    assert adapter(dest) == b"one"
    assert fetch(store, dest).changed


def test_allow_stale_keeps_only_a_verified_copy_of_what_was_asked_for(
    flaky, minio_location, dest, monkeypatch
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    store = open_store(minio_location)
    manifest = publish(store)
    fetch(store, dest)
    flaky.spoil("lose-answer", "GET", "/")
    with pytest.raises(TransientError, match="Cannot reach"):
        fetch(store, dest)
    kept = fetch(store, dest, allow_stale=True)
    assert (kept.stale, kept.manifest.id) == (True, manifest.id)
    for other in ("llama@prod", "mistral", "llama@abcdef12"):
        with pytest.raises(TransientError, match="no earlier copy"):
            fetch(store, dest, other, allow_stale=True)
    with pytest.raises(InputError, match="A10"):
        fetch(store, dest, gpu="A10", allow_stale=True)
    write_files(dest, {"engine/rank0.engine": b"rotten"})
    with pytest.raises(TransientError, match="does not match its digest"):
        fetch(store, dest, allow_stale=True)


def test_a_release_that_was_later_judged_wrong_is_fetched_with_a_warning(local, tmp_path, caplog):
    publish(local.store, keys={"validation": "k"})
    local.record_verdict("llama", "k", "cpp repeats itself.")
    fetch(local.store, tmp_path / "dest")
    assert "judged wrong after it was published: cpp repeats itself." in caplog.text
