"""The policies in infra/, enforced by real MinIO on temporary credentials."""

import json

import pytest
from botocore.exceptions import ClientError

import enginesmith
from enginesmith.errors import InputError
from enginesmith.hashing import CHUNK_BYTES
from enginesmith.registry import Registry
from enginesmith.registry.garbage import Retention
from enginesmith.registry.gc import collect
from enginesmith.registry.verify import verify
from enginesmith.store import open_store
from enginesmith.store.locations import split_url
from enginesmith.store.s3 import s3_client
from tests.support.releases import maker, noise, publish
from tests.support.s3 import client_for, make_bucket


@pytest.fixture
def become(minio, minio_location, monkeypatch, request):
    bucket, prefix = split_url(minio_location)

    def assume(role):
        policy = (request.config.rootpath / f"infra/policies/{role}.json").read_text()
        for word, value in {
            "BUCKET": bucket,
            "PREFIX/": prefix,
            "NAME": "llama",
            "MODELS": f"{bucket}-models",
        }.items():
            policy = policy.replace(word, value)
        keys = client_for(minio, "sts").assume_role(
            RoleArn=f"arn:minio:iam:::role/{role}", RoleSessionName=role, Policy=policy
        )["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
        return open_store(minio_location)

    return assume


def test_a_reader_gets_one_names_releases_and_nothing_else(become, minio_location, tmp_path):
    store = become("publisher")
    for kind in ("source", "checkpoint"):
        store.produce(kind, "k", maker({"weights": kind.encode()}))
    manifest = publish(store, parts={"engine": {"rank0.engine": noise(CHUNK_BYTES + 1)}})
    publish(store, name="llama-private")
    keys = {entry.key for entry in store.backend.entries("")}

    reader = become("reader")
    fetched = enginesmith.fetch("llama", tmp_path / "dest", store=minio_location)
    assert fetched.manifest.id == manifest.id
    assert not next(verify(Registry(reader), [("llama", manifest.id)])).problems
    with pytest.raises(InputError, match="granted"):
        enginesmith.fetch("llama-private", tmp_path / "other", store=minio_location)
    with pytest.raises(InputError, match="granted"):
        Registry(reader).promote("llama", [manifest.id], "prod")

    bucket, prefix = split_url(minio_location)
    client, readable = s3_client(), set()
    for key in keys:
        try:
            client.head_object(Bucket=bucket, Key=prefix + key)
        except ClientError:
            continue
        readable.add(key)
    documents = {
        f"releases/llama/{n}.json" for n in ("catalog", "catalog.copy", f"manifests/{manifest.id}")
    }
    assert readable == documents | {key for key, _ in manifest.files().values()}


def test_only_the_collector_can_delete(become):
    registry = Registry(become("publisher"))
    unused = publish(registry.store, channel=None)
    publish(registry.store, "two")
    assert registry.store.backend.entries("pins/") == []
    with pytest.raises(InputError, match="granted"):
        registry.store.backend.delete([f"releases/llama/manifests/{unused.id}.json"])
    garbage = collect(Registry(become("collector")), Retention(keep=0, days=0), grace_seconds=0)
    assert garbage.releases == [f"llama@{unused.id}"]


def test_a_reader_is_refused_a_revoked_release_whatever_the_catalog_says(
    become, flaky, minio_location, tmp_path
):
    publisher = Registry(become("publisher"))
    revoked, sound = publish(publisher.store), publish(publisher.store, "two", channel="prod")
    keys = [e.key for e in publisher.backend.entries("releases/llama/") if "/catalog" in e.key]
    backup = {key: publisher.backend.read(key).data for key in keys}
    publisher.revoke("llama", revoked.id, "leaks prompts")
    for key, data in backup.items():
        publisher.backend.write(key, data)

    become("reader")
    flaky.spoil("denied", "GET", f"revocations/{sound.id}")  # as AWS answers for a missing key
    with pytest.raises(InputError, match="leaks prompts"):
        enginesmith.fetch("llama", tmp_path / "dest", store=minio_location)
    fetched = enginesmith.fetch("llama@prod", tmp_path / "dest", store=minio_location)
    assert fetched.manifest.id == sound.id


def test_a_publisher_reads_sources_and_cannot_change_them(become, minio, minio_location):
    source = {"Bucket": f"{split_url(minio_location)[0]}-models", "Key": "llama/config.json"}
    make_bucket(minio, source["Bucket"])
    client_for(minio).put_object(**source, Body=b"{}")
    become("publisher")
    client = s3_client()
    assert client.list_objects_v2(Bucket=source["Bucket"])["KeyCount"] == 1
    assert client.get_object(**source)["Body"].read() == b"{}"
    with pytest.raises(ClientError, match="AccessDenied"):
        client.put_object(**source, Body=b"changed")


@pytest.mark.parametrize(
    ("role", "actions"),
    # A multipart upload needs Decrypt as well. MinIO accepts no policy that names an AWS key.
    [("reader", ["kms:Decrypt"]), ("writer", ["kms:Decrypt", "kms:GenerateDataKey"])],
)
def test_an_encrypted_buckets_key_is_granted_and_no_other(request, role, actions):
    policy = json.loads((request.config.rootpath / f"infra/policies/kms-{role}.json").read_text())
    [statement] = policy["Statement"]
    assert statement["Action"] == actions
    assert "*" not in "".join(statement["Resource"])
