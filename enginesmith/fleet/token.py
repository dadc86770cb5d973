"""The Hub token. Only runs that download ask for it."""

import contextlib
import os
from typing import cast

from prefect.blocks.system import Secret

SECRET_BLOCK = "hf-token"


def load_hub_token() -> None:
    """In the environment it is hidden from logs and from subprocesses like any other secret."""
    if not os.environ.get("HF_TOKEN"):
        with contextlib.suppress(ValueError):  # there is no such block
            block = cast("Secret[str]", Secret.load(SECRET_BLOCK))
            os.environ["HF_TOKEN"] = block.get().strip()
