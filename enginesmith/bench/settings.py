"""The recipe's `benchmark` section."""

from typing import Annotated, Any, Literal

from pydantic import Field

from enginesmith.values import LONGEST_WAIT_SECONDS, Count, Section

BENCH_VERSION = 1
"""Raise it when the same settings would measure something else."""

Spread = Annotated[float, Field(ge=0)]


class BenchSettings(Section):
    requests: Annotated[Count, Field(le=100_000)] = 32

    input_mean: Count | None = None
    """Prompt tokens. Left out: 128, or less where the engine's limits need it."""
    input_stdev: Spread | None = None
    """Left out: a quarter of the mean."""
    output_mean: Count | None = None
    """New tokens. Left out: 32, or less where the engine's limits need it."""
    output_stdev: Spread | None = None

    task_ids: int | None = Field(default=None, ge=0, le=4096, strict=True)
    """Requests are spread over this many LoRA task ids, which take the adapters in turn.

    Left out: one per adapter. 0: the base model alone.
    """

    runtime: Literal["openai"] | None = None
    """Measure through the endpoint of `serve`, as a release without an engine always is."""

    seed: int = Field(default=0, ge=0, strict=True)
    timeout_seconds: float = Field(default=1800, gt=0, le=LONGEST_WAIT_SECONDS)

    max_slowdown_percent: float | None = Field(default=None, ge=0, lt=100)
    """Refuse a release whose tokens per second are further below the channel's current one."""

    def identity(self) -> dict[str, Any]:
        """The fields that decide what is measured, for keys."""
        unset = set() if self.runtime else {"runtime"}
        measured = self.model_dump(exclude={"timeout_seconds", "max_slowdown_percent", *unset})
        return {**measured, "version": BENCH_VERSION}
