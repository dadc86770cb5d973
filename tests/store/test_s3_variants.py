"""S3 as other services and other buckets behave, played by MinIO with its requests changed."""

import base64
import hashlib
import threading
import uuid

import pytest

from enginesmith.errors import InputError, TransientError
from enginesmith.hashing import CHUNK_BYTES
from enginesmith.store import open_store
from tests.support.releases import maker, publish
from tests.support.s3 import client_for

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def sending(monkeypatch):
    """Lets a test change each PUT before it is signed, as the signature covers its conditions."""
    import boto3.session

    def change(handler):
        real = boto3.session.Session.client

        def client(*arguments, **options):
            made = real(*arguments, **options)
            made.meta.events.register("before-sign.s3.PutObject", handler)
            return made

        monkeypatch.setattr(boto3.session.Session, "client", client)

    return change


@pytest.mark.parametrize("ignored", ["If-Match", "If-None-Match"])
def test_a_service_that_ignores_conditions_is_refused_before_any_work(
    minio_location, sending, ignored
):
    sending(lambda request, **_: request.headers.__delitem__(ignored))
    store, calls = open_store(minio_location), []
    with pytest.raises(InputError, match=f"ignores {ignored},"):
        store.produce("engine", "k", maker({"a": b"a"}, calls))
    assert calls == store.backend.entries("") == []


def test_a_service_that_wants_etags_unquoted_works(flaky, minio_location):
    flaky.fault = lambda r: "precondition" if '"' in r.headers.get("If-Match", "") else None
    store = open_store(minio_location)
    store.produce("engine", "k", maker({"a": b"old"}))
    record, _ = open_store(minio_location).produce(
        "engine", "k", maker({"a": b"new"}), rebuild=True
    )
    assert store.lookup("engine", "k") == record


def test_a_service_that_refuses_every_condition_is_refused(flaky, minio_location):
    flaky.fault = lambda request: "precondition" if "If-Match" in request.headers else None
    with pytest.raises(InputError, match="refuses If-Match"):
        publish(open_store(minio_location))


def test_a_store_is_probed_once_for_each_server(flaky, minio, minio_location, monkeypatch):
    def probed():
        flaky.requests.clear()
        open_store(minio_location).prepare()
        return any(method == "PUT" for method, _, _ in flaky.requests)

    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", minio["AWS_ENDPOINT_URL"])
        open_store(minio_location).prepare()
    assert [probed(), probed()] == [True, False]


def test_every_put_and_bulk_delete_carries_the_checksum_that_strict_servers_want(flaky, minio):
    def strict(request):
        digest = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        has_md5 = request.headers.get("Content-MD5") == digest
        if request.command == "PUT" and "x-amz-copy-source" not in request.headers:
            return None if has_md5 or "x-amz-checksum-crc32" in request.headers else "invalid"
        return "invalid" if request.path.endswith("?delete") and not has_md5 else None

    bucket, client = f"locked-{uuid.uuid4().hex[:12]}", client_for(minio)
    client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    client.put_object_lock_configuration(
        Bucket=bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    flaky.fault = strict
    store = open_store(f"s3://{bucket}")
    keys = [key for key, _ in publish(store).files().values()]
    store.backend.delete(keys)
    assert not any(map(store.backend.read, keys))


def test_credentials_that_are_renewed_during_an_upload_are_read_again(
    flaky, minio, minio_location, tmp_path, monkeypatch
):
    def issue():
        keys = client_for(minio, "sts").assume_role(
            RoleArn="arn:minio:iam:::role/worker", RoleSessionName="worker"
        )["Credentials"]
        (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id={keys['AccessKeyId']}\n"
            f"aws_secret_access_key={keys['SecretAccessKey']}\n"
            f"aws_session_token={keys['SessionToken']}\n"
        )
        return keys["AccessKeyId"]

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    first, expired = issue(), threading.Event()

    def expire(request):
        if "partNumber=2" in request.path and not expired.is_set():
            issue()
            expired.set()
        return "expired" if expired.is_set() and first in request.headers["Authorization"] else None

    flaky.fault = expire
    store = open_store(minio_location)
    record, _ = store.produce("engine", "k", maker({"rank0": bytes(CHUNK_BYTES + 1)}))
    assert store.lookup("engine", "k") == record
    assert sum(path.endswith("?uploads") for _, path, _ in flaky.requests) == 1


def test_credentials_that_stay_expired_are_bad_input(flaky, minio_location):
    flaky.spoil("expired", "GET", "/")
    with pytest.raises(InputError, match="Renew the credentials"):
        open_store(minio_location).lookup("engine", "k")


def test_a_throttled_renewal_of_a_role_may_pass(flaky, minio_location, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("a pod's token")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:minio:iam:::role/worker")
    monkeypatch.setenv("AWS_RETRY_MODE", "standard")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    flaky.spoil("throttled", "POST", "/")
    with pytest.raises(TransientError, match="Throttling"):
        open_store(minio_location).lookup("engine", "k")


def test_a_server_that_answers_as_aws_does_passes_the_probe(moto_location):
    assert publish(open_store(moto_location))
