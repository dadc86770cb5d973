"""The policies in infra/, enforced by real MinIO on temporary credentials."""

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
from enginesmith.store.s3 import s3_client, split_url
from tests.support.releases import maker, noise, publish
from tests.support.s3 import client_for


@pytest.fixture
def become(minio, minio_location, monkeypatch, request):
    bucket, prefix = split_url(minio_location)

    def assume(role):
        policy = (request.config.rootpath / f"infra/policies/{role}.json").read_text()
        for word, value in {"BUCKET": bucket, "PREFIX/": prefix, "NAME": "llama"}.items():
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
