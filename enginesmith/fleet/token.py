"""Secrets that a run takes from Prefect's blocks, each only where it is needed.

They go into the environment, where they are hidden from logs and subprocesses like any other.
"""

import os
from typing import cast

from prefect.blocks.system import Secret
from prefect.exceptions import ObjectNotFound

from enginesmith.registry.signing.signer import KEY_SETTING


def load_hub_token() -> None:
    """Load the Hub token, for a run that downloads."""
    _load("hf-token", "HF_TOKEN")


def load_signing_key() -> None:
    """Load the signing key, for a run that publishes. A step on another pool never does."""
    _load("signing-key", KEY_SETTING)


def _load(block: str, variable: str) -> None:
    if os.environ.get(variable):
        return
    try:
        os.environ[variable] = cast("Secret[str]", Secret.load(block)).get().strip()
    except ValueError as error:
        if not isinstance(error.__cause__, ObjectNotFound):
            raise
