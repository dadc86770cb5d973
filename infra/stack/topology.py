"""A Prefect server, an S3 server, and two workers that share nothing but those."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import boto3

from enginesmith.startup import module_command
from infra.stack import services

BUCKET = "engines"
WORKERS = {"cpu": "cpu-worker", "a100": "build-worker"}

_PREFECT = list(map(str, module_command("prefect")))
_LOCAL_ONLY = {
    "AWS_ACCESS_KEY_ID": "dummy-access-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_UPDATE": "off",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
_FOREIGN = ("PREFECT_", "AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL")


def up(folder: Path, recipes: Path) -> None:
    if not shutil.which("minio"):
        raise SystemExit("minio is not on PATH. `make stack` installs it.")
    recipes.mkdir(parents=True, exist_ok=True)
    prefect_port, s3_port = _free_ports()
    settings = _LOCAL_ONLY | {
        "PREFECT_API_URL": f"http://127.0.0.1:{prefect_port}/api",
        "PREFECT_HOME": str(folder / "prefect"),
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}",
        "ENGINESMITH_STORE": f"s3://{BUCKET}/store",
        "ENGINESMITH_RECIPES": str(recipes),
    }
    env = _environment(settings)
    _start_s3(folder, s3_port, env)
    address = ["--host", "127.0.0.1", "--port", str(prefect_port)]
    services.start(folder, "prefect", [*_PREFECT, "server", "start", *address], env)
    services.wait_until_up(folder, "s3", f"{env['AWS_ENDPOINT_URL']}/minio/health/cluster")
    _create_bucket(env)
    services.wait_until_up(folder, "prefect", f"{env['PREFECT_API_URL']}/health")
    subprocess.run([sys.executable, "-m", "enginesmith", "deploy"], env=env, check=True)
    (folder / "settings.json").write_text(json.dumps(settings))
    for pool in WORKERS:
        start_worker(folder, pool)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in settings.items()]
    exports.append(f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"')
    (folder / "env").write_text("\n".join([*exports, "unset AWS_PROFILE AWS_SESSION_TOKEN", ""]))


def ui_address(folder: Path) -> str:
    """The address of the running stack's Prefect UI."""
    return _settings(folder)["PREFECT_API_URL"].removesuffix("/api")


def start_worker(folder: Path, pool: str) -> None:
    env = _environment(_settings(folder)) | {
        "ENGINESMITH_HOME": str(folder / WORKERS[pool]),
        # There may be no GPU here, so the build worker takes the CPU targets too.
        "ENGINESMITH_POOLS": json.dumps({"cpu": "a100"}),
        "PREFECT_WORKER_QUERY_SECONDS": "1",
    }
    if pool != "cpu":
        for secret in ("HF_TOKEN", "ENGINESMITH_SIGNING_KEY", "ENGINESMITH_SIGNING_KEY_PASSWORD"):
            env.pop(secret, None)
    options = ["--pool", pool, "--name", WORKERS[pool], "--install-policy", "never"]
    services.start(folder, WORKERS[pool], [*_PREFECT, "worker", "start", *options], env)


def _settings(folder: Path) -> dict[str, str]:
    return dict(json.loads((folder / "settings.json").read_text()))


def _environment(settings: dict[str, str]) -> dict[str, str]:
    return {name: v for name, v in os.environ.items() if not name.startswith(_FOREIGN)} | settings


def _free_ports() -> tuple[int, int]:
    address = ("127.0.0.1", 0)
    with socket.create_server(address) as first, socket.create_server(address) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _start_s3(folder: Path, port: int, env: dict[str, str]) -> None:
    options = ["--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", str(folder / "certs")]
    account = {
        "MINIO_ROOT_USER": env["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": env["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
    }
    services.start(folder, "s3", ["minio", "server", *options, str(folder / "s3")], env | account)


def _create_bucket(env: dict[str, str]) -> None:
    client = boto3.client(
        "s3",
        endpoint_url=env["AWS_ENDPOINT_URL"],
        aws_access_key_id=env["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=env["AWS_SECRET_ACCESS_KEY"],
        region_name=env["AWS_DEFAULT_REGION"],
    )
    with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
        client.create_bucket(Bucket=BUCKET)
