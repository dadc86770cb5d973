"""The shipped storage container, started as KServe's webhook would start it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from enginesmith.errors import InputError
from enginesmith.fetching.kserve import parse_storage_uri
from enginesmith.serving.paths import path_parameter
from enginesmith.store import open_store
from tests.support.kubernetes import INFRA, objects
from tests.support.releases import H100, publish
from tests.support.s3 import make_bucket
from tests.support.signing import make_keys
from tests.support.tls import tls_in_front_of

CLUSTER = objects("kserve-cluster.yaml")
STORAGE = CLUSTER["ClusterStorageContainer", "enginesmith"]["spec"]
PREDICTOR = objects("kserve-service.yaml")["InferenceService", "llama"]["spec"]["predictor"]
URI = PREDICTOR["model"]["storageUri"]
TRITON = {"triton-template": {"llm/config.pbtxt": path_parameter("path", "engine").encode()}}


def test_the_shipped_objects_fit_together():
    assert any(URI.startswith(each["prefix"]) for each in STORAGE["supportedUriFormats"])
    assert STORAGE["container"]["name"] == "storage-initializer"
    assert "args" not in STORAGE["container"]
    runtime = CLUSTER["ClusterServingRuntime", "enginesmith-triton"]["spec"]
    assert PREDICTOR["model"]["modelFormat"]["name"] == runtime["supportedModelFormats"][0]["name"]
    assert f"--gpu={runtime['nodeSelector']['enginesmith/gpu']}" in STORAGE["container"]["command"]


def test_a_uri_holds_a_release_and_options():
    assert parse_storage_uri("enginesmith://llama/") == ("llama", {})
    assert parse_storage_uri(f"{URI}?gpus=2&toolchain-version=2.13.0+cpu&gpu=L40S%2048") == (
        "llama@prod",
        {"gpus": 2, "toolchain_version": "2.13.0+cpu", "gpu": "L40S 48"},
    )


@pytest.mark.parametrize(
    "query", ["store=/tmp", "public-key=", "varient=a", "gpu", "gpu=a&gpu=b", "gpus=0", "gpus=two"]
)
def test_a_uri_with_a_wrong_option_is_refused(query):
    with pytest.raises(InputError, match=query.partition("=")[0]):
        parse_storage_uri(f"{URI}?{query}")


@pytest.mark.integration
def test_the_container_fetches_with_what_kserve_passes(minio, tmp_path, monkeypatch):
    for name, value in minio.items():
        monkeypatch.setenv(name, value)
    container = STORAGE["container"]
    shipped = {each["name"]: each["value"] for each in container["env"]}
    make_bucket(minio, shipped["ENGINESMITH_STORE"].split("/")[2])
    store, keys = open_store(shipped["ENGINESMITH_STORE"]), make_keys(tmp_path)
    keys.sign(store, a100 := publish(store, channel="prod", parts=TRITON))
    publish(store, "unsigned", channel="prod", target=H100)
    # The current folder stands in for the volume: neither can be renamed.
    (models := tmp_path / "models").mkdir()
    (certificates := tmp_path / "custom-certs").mkdir()

    def start(command, uri):
        return subprocess.run(
            [*command, uri, models], env=environment, cwd=models, capture_output=True, text=True
        )

    with tls_in_front_of(minio["AWS_ENDPOINT_URL"], certificates / "cabundle.crt") as endpoint:
        environment = shipped | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
            "HOME": "/nonexistent",
            "AWS_EC2_METADATA_DISABLED": "true",
            "ENGINESMITH_PUBLIC_KEY": keys.public.read_text(),
            # From the service account's Secret and its annotations.
            "AWS_ACCESS_KEY_ID": minio["AWS_ACCESS_KEY_ID"],
            "AWS_SECRET_ACCESS_KEY": minio["AWS_SECRET_ACCESS_KEY"],
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "S3_ENDPOINT": endpoint.removeprefix("https://"),
            "S3_USE_HTTPS": "1",
            "awsAnonymousCredential": "false",
            "CA_BUNDLE_CONFIGMAP_NAME": "global-ca-bundle",
            "CA_BUNDLE_VOLUME_MOUNT_POINT": str(certificates),
        }
        fetched = start(container["command"], URI)
        assert fetched.returncode == 0, fetched.stderr
        assert f"{models}/engine" in (models / "triton/llm/config.pbtxt").read_text()

        dockerfile = (INFRA / "docker/fetch.Dockerfile").read_text()
        entrypoint = json.loads(re.search("^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
        for command in (container["command"], entrypoint):
            refused = start(command, f"{URI}?gpu=H100-80GB")
            assert (refused.returncode, "is not signed" in refused.stderr) == (1, True)
    assert (models / "manifest.json").read_bytes() == a100.encode()
