import base64
import hashlib
import json
import shutil
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

import enginesmith
from enginesmith.errors import InputError, IntegrityError
from enginesmith.hashing import CHUNK_BYTES
from enginesmith.redaction import environment_without_secrets, redact
from enginesmith.registry import Registry
from enginesmith.registry.signing import signer
from enginesmith.registry.signing.signatures import SignatureError
from enginesmith.serving.paths import path_parameter
from enginesmith.store import layout, open_store
from enginesmith.store.transfer import sha256_of_stored
from tests.support.releases import flip_a_byte, noise, publish, read_files
from tests.support.signing import make_keys


@pytest.fixture
def ours(tmp_path):
    return make_keys(tmp_path, "ours")


@pytest.fixture
def theirs(tmp_path):
    return make_keys(tmp_path, "theirs")


def fetch(store, dest, key, **options):
    return enginesmith.fetch("llama", dest, store=store.location, public_key=key, **options)


def place(release):
    return layout.signatures(release.name, release.id)


def test_a_release_is_signed_later_and_fetched(run, store, ours, tmp_path):
    release = publish(store)
    assert "is not signed" in run("fetch", "llama", "d", "--public-key", "ours.pub", expect=1)
    assert "DAMAGED" not in run("verify", "llama")
    run("verify", "llama", "--public-key", "ours.pub", expect=1)
    assert not (tmp_path / "d").exists()

    assert "now signed" in run("sign", "llama@latest", "--key", "ours.pem")
    assert "already signed" in run("sign", f"llama@{release.id[:8]}", "--key", "ours.pem")
    fetched = run("fetch", "llama", "d", "--public-key", "ours.pub", "--json")
    assert fetched["release"] == release.id
    assert fetched["signed_by"] == hashlib.sha256(ours.public.read_bytes()).hexdigest()
    again = run("fetch", "llama", "d", "--json")
    assert (again["changed"], again["signed_by"]) == (False, None)
    run("verify", "llama", "--public-key", "ours.pub")


def unsigned(store, good, ours, theirs):
    publish(store, "forged")


def signed_by_another_key(store, good, ours, theirs):
    theirs.sign(store, publish(store, "forged"))


def with_another_releases_signature(store, good, ours, theirs):
    store.backend.write(place(publish(store, "forged")), store.backend.read(place(good)).data)


def signed_for_another_name(store, good, ours, theirs):
    ours.sign(store, other := publish(store, "forged", name="other"))
    store.backend.write(place(publish(store, "forged")), store.backend.read(place(other)).data)


def copied_whole_from_another_name(store, good, ours, theirs):
    ours.sign(store, other := publish(store, "forged", name="other"))
    for entry in store.backend.entries("releases/other/"):
        data = store.backend.read(entry.key).data
        if "catalog" in entry.key:
            data = data.replace(b'"other"', b'"llama"')
        store.backend.write(entry.key.replace("/other/", "/llama/"), data)
    store.backend.delete([layout.manifest("llama", good.id)])
    assert Registry(store).catalog("llama").channels_at() == {other.id: ["latest"]}


def with_an_edited_statement(store, good, ours, theirs):
    forged = publish(store, "forged")
    document = json.loads(store.backend.read(place(good)).data)
    (envelope,) = (bundle["dsseEnvelope"] for bundle in document["bundles"].values())
    statement = base64.b64decode(envelope["payload"]).replace(good.id.encode(), forged.id.encode())
    envelope["payload"] = base64.b64encode(statement).decode()
    store.backend.write(place(forged), json.dumps(document).encode())


def with_an_altered_file(store, good, ours, theirs):
    ours.sign(store, newer := publish(store, "newer"))
    flip_a_byte(store, newer.files()["adapters/support/weights.npy"][0])


def with_an_altered_manifest(store, good, ours, theirs):
    ours.sign(store, newer := publish(store, "newer"))
    store.backend.write(layout.manifest("llama", newer.id), newer.encode() + b" ")


def with_its_signature_deleted(store, good, ours, theirs):
    store.backend.delete([place(good)])


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (unsigned, "is not signed"),
        (signed_by_another_key, "signed by another key"),
        (with_another_releases_signature, "made for another release"),
        (signed_for_another_name, "another name"),
        (copied_whole_from_another_name, "is a release of 'other'"),
        (with_an_edited_statement, "signature was altered"),
        (with_an_altered_file, "does not match its digest"),
        (with_an_altered_manifest, "does not match the release's id"),
        (with_its_signature_deleted, "is not signed"),
    ],
)
def test_tampering_is_refused_and_reaches_no_dest(store, ours, theirs, tmp_path, tamper, message):
    ours.sign(store, good := publish(store))
    before = read_files(fetch(store, tmp_path / "old", ours.public).path)
    tamper(store, good, ours, theirs)
    for dest in ("old", "new"):
        with pytest.raises(IntegrityError, match=message):
            fetch(store, tmp_path / dest, ours.public, allow_stale=True)
    assert read_files(tmp_path / "old") == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "bundles",
    [
        [],
        {"k": {}},
        {"k": {"dsseEnvelope": []}},
        {"k": {"dsseEnvelope": {"payload": "é", "signatures": []}}},
        {"k": {"dsseEnvelope": {"payload": "", "payloadType": 1, "signatures": [{"sig": ""}]}}},
    ],
)
def test_a_malformed_signature_is_refused_until_it_is_made_again(store, ours, tmp_path, bundles):
    release = publish(store)
    data = json.dumps({"format_version": 1, "bundles": bundles}).encode()
    store.backend.write(place(release), data)
    with pytest.raises(SignatureError, match="enginesmith sign llama@"):
        fetch(store, tmp_path / "d", ours.public)
    assert fetch(store, tmp_path / "d", None).signed_by is None
    ours.sign(store, release)
    assert fetch(store, tmp_path / "d", ours.public).signed_by


def test_a_stale_copy_must_be_signed_too(store, ours, theirs, tmp_path):
    release = publish(store)
    fetch(store, tmp_path / "unsigned", None)
    ours.sign(store, release)
    fetch(store, tmp_path / "signed", ours.public)
    ours.sign(store, publish(store, "two"))
    fetch(store, tmp_path / "swapped", ours.public)
    shutil.copy(tmp_path / "signed/model.sig", tmp_path / "swapped")
    shutil.rmtree(store.location)

    kept = fetch(store, tmp_path / "signed", ours.public, allow_stale=True)
    assert (kept.stale, kept.changed, bool(kept.signed_by)) == (True, False, True)
    for dest, key in (("unsigned", ours), ("swapped", ours), ("signed", theirs)):
        with pytest.raises(SignatureError, match="earlier copy cannot be kept"):
            fetch(store, tmp_path / dest, key.public, allow_stale=True)


def test_keys_are_rotated(store, ours, theirs, tmp_path, monkeypatch):
    ours.sign(store, release := publish(store))
    both = theirs.public.read_text() + ours.public.read_text()
    (tmp_path / "both.pub").write_text("# Ours.\n" + both, encoding="utf-8-sig", newline="\r\n")
    old = fetch(store, tmp_path / "d", [theirs.public, ours.public]).signed_by
    for setting in (both, f"{theirs.public}:{ours.public}", str(tmp_path / "both.pub")):
        monkeypatch.setenv("ENGINESMITH_PUBLIC_KEY", setting)
        assert fetch(store, tmp_path / "d", None).signed_by == old
    theirs.sign(store, release)
    assert fetch(store, tmp_path / "d", theirs.public).signed_by not in (None, old)
    assert fetch(store, tmp_path / "d", ours.public).signed_by == old


def test_a_key_that_cannot_work_is_never_taken_for_no_key(store, ours, tmp_path, monkeypatch):
    release = publish(store)
    other = make_keys(tmp_path, "other", ed25519.Ed25519PrivateKey.generate())
    (tmp_path / "empty").touch()
    for key in ("", [], tmp_path / "absent", tmp_path / "empty", ours.private, other.public):
        with pytest.raises(InputError, match="public key"):
            fetch(store, tmp_path / "d", key)
    locked = make_keys(tmp_path, "locked", password=b"a password")
    for path, message in (
        (ours.public, "no private key"),
        (other.private, "not an EC key"),
        (locked.private, "is encrypted"),
    ):
        with pytest.raises(InputError, match=message):
            signer.configured_key(str(path))
    monkeypatch.setenv("ENGINESMITH_SIGNING_KEY_PASSWORD", "a password")
    assert locked.sign(store, release)


def test_the_key_is_kept_from_subprocesses_and_logs(ours, monkeypatch):
    text = ours.private.read_text()
    assert redact(f"with {text}") == "with [redacted]\n"
    monkeypatch.setenv("ENGINESMITH_SIGNING_KEY", text)
    assert "ENGINESMITH_SIGNING_KEY" not in environment_without_secrets()
    assert text.splitlines()[1] not in repr(signer.configured_key())


def test_a_damaged_or_revoked_release_is_not_signed(run, store, ours):
    damaged, revoked = publish(store, "damaged"), publish(store, "revoked")
    flip_a_byte(store, damaged.files()["adapters/support/weights.npy"][0])
    Registry(store).revoke("llama", revoked.id, "wrong")
    assert "digest" in run("sign", f"llama@{damaged.id}", "--key", "ours.pem", expect=1)
    assert "revoked" in run("sign", "llama", "--key", "ours.pem", expect=2)
    assert not store.backend.entries("releases/llama/signatures/")


def test_only_files_that_this_key_has_not_signed_are_read(store, ours, theirs, monkeypatch):
    ours.sign(store, publish(store, "one"))
    second, read = publish(store, "two"), []

    def noted(backend, key, digest):
        read.append(key.rpartition("/")[2])
        return sha256_of_stored(backend, key, digest)

    monkeypatch.setattr(signer, "sha256_of_stored", noted)
    ours.sign(store, second)
    assert read == ["weights.npy"]
    theirs.sign(store, second)
    assert "rank0.engine" in read


def test_gc_removes_a_signature_with_its_release(run, store, ours):
    for label in ("one", "two", "three"):
        ours.sign(store, publish(store, label))
    run("gc", "--keep", "0", "--keep-days", "0", "--grace-seconds", "0")
    kept = {layout.signatures("llama", r.id) for r in Registry(store).catalog("llama").releases}
    assert len(kept) == 2
    assert {entry.key for entry in store.backend.entries("releases/llama/signatures/")} == kept


def test_a_chunk_that_is_read_twice_is_hashed_once(flaky, minio_location):
    store, data = open_store(minio_location), noise(CHUNK_BYTES + 9)
    key, digest = publish(store, parts={"engine": {"a": data}}).files()["engine/a"]
    faults = iter(["cut", None, "garble"])
    flaky.fault = lambda request: next(faults, None)
    assert sha256_of_stored(store.backend, key, digest) == hashlib.sha256(data).hexdigest()


@pytest.mark.integration
@pytest.mark.parametrize(("curve", "mounted"), [(ec.SECP256R1, False), (ec.SECP384R1, True)])
def test_model_signing_accepts_a_fetched_release(store, tmp_path, monkeypatch, curve, mounted):
    keys, dest = make_keys(tmp_path, key=ec.generate_private_key(curve())), tmp_path / "dest"
    parts = {
        "": {"report.html": b""},
        "engine-2": {"é a": b"sorted after engine/"},
        "triton-template": {"llm/config.pbtxt": path_parameter("path", "engine").encode()},
    }
    keys.sign(store, publish(store, "earlier", parts=parts))
    keys.sign(store, publish(store, parts=parts))
    if mounted:
        dest.mkdir()
        monkeypatch.chdir(dest)
    fetch(store, dest, None)
    folder = (dest / ".enginesmith/current").resolve() if mounted else dest

    def verify():
        options = ["--signature", folder / "model.sig", "--public_key", keys.public, folder]
        command = [sys.executable, "-m", "model_signing", "verify", "key", *options]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    assert verify() == (0, "Verification succeeded\n")
    if not mounted:
        (folder / "triton-template/llm/config.pbtxt").write_text("altered")
        assert "mismatch" in verify()[1]
