"""Which client moves the bytes under each kind of AWS settings, and that either gets them right."""

import json
import subprocess
from urllib.parse import urlsplit

import pytest

import enginesmith
from enginesmith.errors import InputError, IntegrityError, TransientError
from enginesmith.store import open_store
from tests.support.flaky_s3 import flaky_s3
from tests.support.releases import noise, publish, python
from tests.support.s3 import client_for
from tests.support.tls import tls_in_front_of

ENGINE = noise(5 << 20)
NAME = "rank #0 é+%41.engine"


@pytest.fixture(autouse=True)
def _no_ca_bundle(monkeypatch):
    for name in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def fetch(flaky, minio_location, tmp_path, monkeypatch):
    """Fetches, and returns the clients that asked for the engine."""
    monkeypatch.setenv("HOME", str(tmp_path))
    publish(open_store(minio_location), parts={"engine": {NAME: ENGINE}})

    def fetch(fault=lambda client: None):
        clients = []

        def note(request):
            if request.path.endswith(".engine"):
                native = "Botocore" not in request.headers["User-Agent"]
                clients.append("native" if native else "botocore")
                return fault(clients[-1])
            return None

        flaky.fault = note
        fetched = enginesmith.fetch("llama", tmp_path / "dest", store=minio_location)
        assert (fetched.path / "engine" / NAME).read_bytes() == ENGINE
        return clients

    return fetch


@pytest.mark.parametrize("source", ["environment", "file", "process"])
def test_temporary_credentials_reach_the_native_client(fetch, minio, tmp_path, monkeypatch, source):
    role = {"RoleArn": "arn:minio:iam:::role/reader", "RoleSessionName": "reader"}
    keys = client_for(minio, "sts").assume_role(**role)["Credentials"]
    del keys["Expiration"]
    names = {
        "aws_access_key_id": keys["AccessKeyId"],
        "aws_secret_access_key": keys["SecretAccessKey"],
        "aws_session_token": keys["SessionToken"],
    }
    (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))
    if source == "environment":
        for name, value in names.items():
            monkeypatch.setenv(name.upper(), value)
    else:
        settings = names if source == "file" else {"credential_process": f"cat {tmp_path}/keys"}
        lines = ["[profile reader]", *(f"{name} = {value}" for name, value in settings.items())]
        (tmp_path / ".aws").mkdir()
        (tmp_path / ".aws/config").write_text("\n".join(lines))
        monkeypatch.setenv("AWS_PROFILE", "reader")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert fetch() == ["native"]


@pytest.mark.parametrize("fault", ["cut", "busy", "denied", "expired", "lose-answer"])
def test_botocore_finishes_what_the_native_client_could_not(fetch, fault):
    assert fetch(lambda client: fault if client == "native" else None) == ["native", "botocore"]


@pytest.mark.parametrize("bypassed", [False, True])
def test_a_proxy_is_followed_as_botocore_follows_it(fetch, flaky, monkeypatch, bypassed):
    with flaky_s3(flaky.endpoint) as proxy:
        monkeypatch.setenv("http_proxy", proxy.endpoint)
        monkeypatch.setenv("ALL_PROXY", proxy.endpoint)
        monkeypatch.setenv("no_proxy", urlsplit(flaky.endpoint).netloc if bypassed else "")
        assert fetch() == ["native" if bypassed else "botocore"]
    assert any(path.endswith(".engine") for _, path, _ in proxy.requests) != bypassed


def test_a_certificate_is_checked_against_the_ca_bundle(fetch, flaky, tmp_path, monkeypatch):
    with tls_in_front_of(flaky.endpoint, tmp_path / "ca.pem") as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
        with pytest.raises(TransientError, match="CERTIFICATE_VERIFY_FAILED"):
            fetch()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert fetch() == ["botocore"]


def test_mistakes_are_still_named(fetch, minio_location, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Create the bucket"):
        enginesmith.fetch("llama", tmp_path / "dest", store="s3://no-such-bucket")
    backend = open_store(minio_location).backend
    (key,) = (entry.key for entry in backend.entries("releases/") if entry.key.endswith(NAME))
    backend.write(key, ENGINE[:-1])
    with pytest.raises(IntegrityError, match="cut short"):
        fetch()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy-key")
    with pytest.raises(InputError, match="Check AWS_SECRET_ACCESS_KEY"):
        fetch()


@pytest.mark.integration
def test_plain_settings_need_no_botocore(fetch, minio_location, tmp_path):
    script = (
        "import enginesmith, sys; enginesmith.fetch('llama', sys.argv[1], store=sys.argv[2]); "
        "print(*{'botocore', 'cryptography', 'pydantic_settings', 'obstore'} & sys.modules.keys())"
    )
    assert subprocess.check_output(python(script, tmp_path / "d", minio_location)) == b"obstore\n"


def test_the_route_on_aws_names_the_bucket_in_the_host(monkeypatch):
    from botocore.awsrequest import AWSResponse
    from urllib3 import HTTPResponse

    from enginesmith.store.s3 import Bucket

    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    bucket = Bucket("engines")
    assert bucket.route() is None
    # Answered here, so that nothing is sent.
    bucket.client.meta.events.register(
        "before-send", lambda request, **_: AWSResponse(request.url, 200, {}, HTTPResponse(b""))
    )
    bucket.client.get_object(Bucket="engines", Key="engines/a")
    route = bucket.route()
    assert route.endpoint == "https://engines.s3.eu-west-1.amazonaws.com"
    assert (route.region, route.bucket_in_host) == ("eu-west-1", True)
