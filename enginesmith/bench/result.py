"""What a benchmark measured."""

from dataclasses import dataclass

from enginesmith.bench.settings import LatencyLimits, Load
from enginesmith.values import Value

METRIC_NAMES = {
    "tokens_per_second": "throughput",
    "goodput": "goodput",
    "ttft_ms": "p90 time to first token",
    "tpot_ms": "p90 time per output token",
}


class Latency(Value):
    """How long requests took, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Measurement:
    """One run in full batches."""

    tool: str
    seconds: float
    latency_ms: Latency


class Round(Value):
    """One pass over a level's requests. Its two times are 90th percentiles."""

    tokens_per_second: float
    goodput: float
    ttft_ms: float
    tpot_ms: float | None


class Level(Load):
    """The served release under one load. Rates are means of the rounds; times pool them."""

    requests: int
    """In each round, like the token counts."""
    input_tokens: int
    output_tokens: int
    tokens_per_second: float
    """Output tokens."""
    noise_percent: float | None
    """Half the 95% confidence interval of `tokens_per_second`. One round gives none."""
    requests_per_second: float
    goodput: float
    """Requests per second that met every limit."""
    ttft_ms: Latency
    """Time to first token: from sending a request to the first piece of its answer."""
    tpot_ms: Latency | None
    """Time per output token after the first. None if every answer arrived in one piece."""
    latency_ms: Latency
    meets_limits: bool
    rounds: tuple[Round, ...]

    def figure(self, metric: str) -> float | None:
        """Return the one number that stands for a metric: a rate, or a time's 90th percentile."""
        value: Latency | float | None = getattr(self, metric)
        return value.p90 if isinstance(value, Latency) else value

    def misses(self, limits: LatencyLimits | None) -> list[str]:
        """Return a sentence for each limit that this level does not meet."""
        found = []
        for metric, limit in limits.stated.items() if limits else ():
            subject, value = f"At {self.label}, the {METRIC_NAMES[metric]}", self.figure(metric)
            if value is None:
                found.append(f"{subject} is unknown, as every answer arrived in one piece.")
            elif value > limit:
                found.append(f"{subject} is {value:,.1f} ms, over the limit of {limit:,g} ms.")
        return found


class BenchResult(Value):
    """A benchmark as manifests hold it. Under load, its own figures are its fastest level's."""

    format_version: int = 1
    tool: str
    """gptManagerBenchmark, the cpp or openai runtime, or the endpoint under load."""
    gpu: str
    dataset: str
    """A digest of the requests' lengths and of whether they use an adapter."""
    requests: int
    task_ids: int
    input_tokens: int
    output_tokens: int
    seconds: float
    tokens_per_second: float
    """Output tokens."""
    requests_per_second: float
    latency_ms: Latency
    levels: tuple[Level, ...] = ()
    """Empty for a run in full batches."""
    limits: LatencyLimits | None = None
    """Those that goodput was counted under."""

    @property
    def misses(self) -> list[str]:
        """A sentence for each limit that a level does not meet."""
        return [miss for level in self.levels for miss in level.misses(self.limits)]

    @property
    def best_level(self) -> Level | None:
        """The level with the highest goodput among those that meet the limits."""
        meeting = [level for level in self.levels if level.meets_limits]
        return max(meeting, key=lambda level: level.goodput, default=None)
