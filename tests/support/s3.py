"""MinIO, SeaweedFS and moto on loopback. Each context manager yields the AWS settings."""

import json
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
    endpoint = f"http://127.0.0.1:{port}"
    command, environment = minio_command(folder, port)
    with _running(
        command,
        environment,
        folder / "minio.log",
        lambda: _answers(f"{endpoint}/minio/health/cluster"),
    ):
        yield {**SAFE_ENVIRONMENT, "AWS_ENDPOINT_URL": endpoint}


@contextmanager
def seaweedfs_server(folder):
    keys = {
        "accessKey": SAFE_ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "secretKey": SAFE_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
    }
    users = {"identities": [{"name": "test", "credentials": [keys], "actions": ["Admin"]}]}
    (folder / "users.json").write_text(json.dumps(users))
    ports = {
        f"{service}.port{protocol}": free_port()
        for service in ("master", "volume", "filer", "s3")
        for protocol in ("", ".grpc")
    }
    options = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "s3.config": folder / "users.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 2000,  # each bucket takes several
        "volume.minFreeSpace": 0,
    }
    command = [find_tool("weed"), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with _running(
        command,
        {**os.environ, **SAFE_ENVIRONMENT},
        folder / "weed.log",
        lambda: _answers(f"{endpoint}/healthz"),
    ):
        yield {**SAFE_ENVIRONMENT, "AWS_ENDPOINT_URL": endpoint}


@contextmanager
def _running(command, environment, log_path, is_ready):
    with log_path.open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start: {log_path.read_text()}")
            time.sleep(0.1)
        yield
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


def _require(tool):
    if not find_tool(tool):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is missing: `make tools`")


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    _require("weed")
    with seaweedfs_server(tmp_path_factory.mktemp("seaweedfs")) as settings:
        yield settings


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    _require("minio")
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
def seaweedfs_location(seaweedfs, monkeypatch):
    return _new_location(seaweedfs, monkeypatch)


@pytest.fixture
def moto_location(moto, monkeypatch):
    return _new_location(moto, monkeypatch)


@pytest.fixture
def folder_location(tmp_path):
    return str(tmp_path / "the store")


@pytest.fixture(params=["folder", "seaweedfs", "minio"])
def store_location(request):
    """An empty store of each kind in turn."""
    return request.getfixturevalue(f"{request.param}_location")


@pytest.fixture
def flaky(minio, minio_location, monkeypatch):
    """A proxy that can spoil requests; stores opened from now on reach MinIO through it."""
    with flaky_s3(minio["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
