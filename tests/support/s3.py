"""S3 servers on loopback: real MinIO and moto. Each context manager yields the AWS settings."""

import logging
import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.environment import SAFE_ENVIRONMENT
from tests.support.flaky_s3 import flaky_s3

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def find_tool(name):
    return shutil.which(name, path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def minio_command(folder, port):
    """The command line and environment of a MinIO that accepts SAFE_ENVIRONMENT's keys."""
    environment = {
        **os.environ,
        **SAFE_ENVIRONMENT,
        "MINIO_ROOT_USER": SAFE_ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": SAFE_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
    }
    options = ["--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", str(folder / "certs")]
    return [find_tool("minio"), "server", *options, str(folder / "data")], environment


@contextmanager
def minio_server(folder, port=None):
    port = port or free_port()
    folder.mkdir(parents=True, exist_ok=True)
    command, environment = minio_command(folder, port)
    with (folder / "minio.log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        endpoint = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + 120
        while not _answers(f"{endpoint}/minio/health/cluster"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"MinIO did not start: {(folder / 'minio.log').read_text()}")
            time.sleep(0.1)
        yield {**SAFE_ENVIRONMENT, "AWS_ENDPOINT_URL": endpoint}
    finally:
        process.kill()
        process.wait()


@contextmanager
def moto_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        port = server.get_host_and_port()[1]
        yield {**SAFE_ENVIRONMENT, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    finally:
        server.stop()


def client_for(settings, service="s3"):
    import boto3

    return boto3.client(
        service,
        endpoint_url=settings["AWS_ENDPOINT_URL"],
        aws_access_key_id=settings["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=settings["AWS_SECRET_ACCESS_KEY"],
        region_name=settings["AWS_DEFAULT_REGION"],
    )


def make_bucket(settings, bucket=None):
    """Create a bucket and return its s3:// address."""
    bucket = bucket or f"test-{uuid.uuid4().hex[:12]}"
    client_for(settings).create_bucket(Bucket=bucket)
    return f"s3://{bucket}"


def _answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not find_tool("minio"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("MinIO is missing: `make tools`")
    with minio_server(tmp_path_factory.mktemp("minio")) as settings:
        yield settings


@pytest.fixture(scope="session")
def moto():
    with moto_server() as settings:
        yield settings


def _new_location(settings, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    return f"{make_bucket(settings)}/team/engines"


@pytest.fixture
def minio_location(minio, monkeypatch):
    """An empty store on MinIO, with the environment set to reach it."""
    return _new_location(minio, monkeypatch)


@pytest.fixture
def moto_location(moto, monkeypatch):
    return _new_location(moto, monkeypatch)


@pytest.fixture
def folder_location(tmp_path):
    return str(tmp_path / "the store")


@pytest.fixture(params=["folder", "moto", "minio"])
def store_location(request):
    """An empty store of each kind in turn."""
    return request.getfixturevalue(f"{request.param}_location")


@pytest.fixture
def flaky(minio, minio_location, monkeypatch):
    """A proxy that can spoil requests; stores opened from now on reach MinIO through it."""
    with flaky_s3(minio["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
