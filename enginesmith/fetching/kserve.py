"""Fetch as KServe's storage initializer, which is started with a storage URI and a folder."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from enginesmith.errors import InputError, did_you_mean

SCHEME = "enginesmith://"

# The store and the trusted keys are not among these: they are the cluster's to choose.
_OPTIONS = ("variant", "gpu", "gpus", "toolchain-version", "backend")


def parse_storage_uri(uri: str) -> tuple[str, dict[str, Any]]:
    """Split enginesmith://NAME@CHANNEL?OPTION=VALUE into a release and keywords for `fetch`."""
    release, _, query = uri.removeprefix(SCHEME).partition("?")
    keywords: dict[str, Any] = {}
    # A version such as 2.13.0+cpu holds a plus, which a form would read as a space.
    for option, value in parse_qsl(query.replace("+", "%2B"), keep_blank_values=True):
        if option not in _OPTIONS:
            raise InputError(f"{uri} has no option '{option}'.{did_you_mean(option, _OPTIONS)}")
        if not value or (keyword := option.replace("-", "_")) in keywords:
            raise InputError(f"{uri} must give '{option}' once, with a value.")
        if option == "gpus" and not (value.isdecimal() and int(value)):
            raise InputError(f"{uri} must give 'gpus' as a number from 1 up.")
        keywords[keyword] = int(value) if option == "gpus" else value
    return release.removesuffix("/"), keywords


def use_cluster_ca_bundle() -> None:
    """Trust the CA bundle that KServe mounts, unless AWS_CA_BUNDLE already names one."""
    folder = os.environ.get("CA_BUNDLE_VOLUME_MOUNT_POINT")
    if folder and os.environ.get("CA_BUNDLE_CONFIGMAP_NAME"):
        os.environ.setdefault("AWS_CA_BUNDLE", str(Path(folder, "cabundle.crt")))
