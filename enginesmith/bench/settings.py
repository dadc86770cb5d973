"""The recipe's `benchmark` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from enginesmith.hashing import key_of
from enginesmith.prompts import Prompts
from enginesmith.values import LONGEST_WAIT_SECONDS, Count, OneOrMore, Section, Value

BENCH_VERSION = 1
"""Raise it when the same settings would measure something else."""

MAX_LEVELS = 32
MAX_ROUNDS = 30

_LOAD_FIELDS = {"concurrency", "request_rate", "limits", "rounds", "prompts", "prompts_file"}


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


Spread = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_boolean)]
Concurrency = Annotated[Count, Field(le=4096)]


class LatencyLimits(Section):
    """What nine requests in ten must meet, in milliseconds."""

    ttft_ms: Positive | None = None
    """Time to first token."""
    tpot_ms: Positive | None = None
    """Time per output token, after the first."""

    @property
    def stated(self) -> dict[str, float]:
        """The limits that are set, by name."""
        return self.model_dump(exclude_none=True)


class Load(Value):
    """How requests are sent. One of the two fields is set."""

    concurrency: int | None = None
    """This many are in flight: each is sent as soon as another ends."""
    request_rate: float | None = None
    """This many arrive each second on average, whether or not the server keeps up."""

    @property
    def label(self) -> str:
        """Such as "concurrency 8" or "2.5 requests/s"."""
        if self.concurrency:
            return f"concurrency {self.concurrency}"
        return f"{self.request_rate:g} requests/s"


class BenchSettings(Section):
    """What a benchmark sends, and how fast a release must be."""

    requests: Annotated[Count, Field(le=100_000)] = 32
    """Under load, this many are sent in each round of each level."""

    concurrency: Annotated[OneOrMore[Concurrency], Field(max_length=MAX_LEVELS)] = ()
    request_rate: Annotated[OneOrMore[Positive], Field(max_length=MAX_LEVELS)] = ()
    rounds: Annotated[Count, Field(le=MAX_ROUNDS)] = 3
    """How often each level is measured. The spread between rounds gives the noise."""
    limits: LatencyLimits | None = None
    """Refuse a release that misses these at any level."""

    prompts: Prompts = ()
    """Sent in place of random token ids."""
    prompts_file: str | None = None
    """More prompts, from a text, JSON or CSV file. Loading a recipe moves them into `prompts`."""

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

    @field_validator("limits")
    @classmethod
    def _empty_is_none(cls, limits: LatencyLimits | None) -> LatencyLimits | None:
        return limits if limits and limits.stated else None

    @property
    def under_load(self) -> bool:
        """Whether these settings measure the served release at levels of load, not in batches."""
        return bool(self.concurrency or self.request_rate or self.limits or self.prompts)

    @property
    def loads(self) -> list[Load]:
        """The levels of a measurement under load, lightest first. The default is concurrency 1."""
        loads = [Load(concurrency=each) for each in sorted(set(self.concurrency))]
        loads += [Load(request_rate=each) for each in sorted(set(self.request_rate))]
        return loads or [Load(concurrency=1)]

    def requests_at(self, load: Load) -> int:
        """Return how many requests a round sends: no fewer than it must have in flight."""
        return max(self.requests, load.concurrency or 0)

    def identity(self) -> dict[str, Any]:
        """Return the fields that decide what is measured, for keys."""
        unkeyed = {"timeout_seconds", "max_slowdown_percent", *_LOAD_FIELDS}
        measured = self.model_dump(exclude=unkeyed)
        if self.under_load or not self.runtime:
            del measured["runtime"]
        if self.under_load:
            measured |= {
                "levels": [load.label for load in self.loads],
                "rounds": self.rounds,
                "limits": self.limits.stated if self.limits else {},
                "prompts": key_of(self.prompts) if self.prompts else None,
            }
        return {**measured, "version": BENCH_VERSION}
