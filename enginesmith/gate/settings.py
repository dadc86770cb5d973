"""The recipe's `validate` section."""

from typing import Literal

from pydantic import Field

from enginesmith.values import Count, Section


class GateSettings(Section):
    runtimes: tuple[str, ...] = Field(default=("python", "cpp"), min_length=1)
    prompts: tuple[str | tuple[int, ...], ...] = ()
    """Text or token ids, added to the suite."""
    prompts_file: str | None = None
    """More prompts, from a text or JSON Lines file. Planning moves them into `prompts`."""
    suite: Literal["standard", "none"] = "standard"
    max_new_tokens: Count = 32
    timeout_seconds: Count = 1800
    """For each runtime."""
