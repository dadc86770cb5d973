"""The Hub token. Only runs that download ask for it."""

import contextlib
import os

from prefect.blocks.system import Secret

SECRET_BLOCK = "hf-token"


def load_hub_token() -> None:
    """In the environment it is hidden from logs and from subprocesses like any other secret."""
    if not os.environ.get("HF_TOKEN"):
        with contextlib.suppress(ValueError):  # there is no such block
            os.environ["HF_TOKEN"] = str(Secret.load(SECRET_BLOCK).get()).strip()
