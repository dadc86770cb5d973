"""What a benchmark measured, and whether that is too slow to publish."""

import logging
from dataclasses import dataclass

from enginesmith.bench.settings import BenchSettings
from enginesmith.errors import GateError
from enginesmith.values import Value

log = logging.getLogger(__name__)


class Latency(Value):
    """Of whole requests, in milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Measurement:
    tool: str
    seconds: float
    latency_ms: Latency


class BenchResult(Value):
    format_version: int = 1
    tool: str
    """gptManagerBenchmark, or the cpp or openai runtime."""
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


def check_speed(result: BenchResult, baseline: BenchResult | None, settings: BenchSettings) -> None:
    """Raise GateError if `result` is too far below a baseline that was measured the same way."""
    limit = settings.max_slowdown_percent
    if limit is None:
        return
    if baseline is None:
        log.warning("Speed was not compared: the channel has no release measured on this GPU.")
        return
    for field in ("gpu", "tool", "dataset"):
        if getattr(result, field) != getattr(baseline, field):
            log.warning(
                "Speed was not compared: the current release was measured with another %s.", field
            )
            return
    slowdown = 100 * (1 - result.tokens_per_second / baseline.tokens_per_second)
    if round(slowdown, 6) > limit:
        raise GateError(
            f"The engine makes {result.tokens_per_second:,.1f} tokens/s on {result.gpu}, "
            f"{slowdown:.1f}% slower than the current release's {baseline.tokens_per_second:,.1f}; "
            f"the recipe allows {limit:g}%. Undo the change, raise "
            "benchmark.max_slowdown_percent, or measure again with --revalidate."
        )
