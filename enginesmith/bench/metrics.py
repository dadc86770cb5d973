"""A level's figures, from the times of its requests. The definitions are AIPerf's and vLLM's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from enginesmith.bench.noise import margin_percent
from enginesmith.bench.result import Latency, Level, Round
from enginesmith.bench.settings import LatencyLimits, Load


@dataclass(frozen=True)
class Timing:
    """When a request was sent, and when the first and last piece of its answer came, in seconds."""

    sent: float
    first: float
    last: float
    pieces: int
    tokens: int

    @property
    def ttft_ms(self) -> float:
        return 1000 * (self.first - self.sent)

    @property
    def tpot_ms(self) -> float | None:
        """None for an answer of one token or one piece, which shows no pace."""
        if min(self.tokens, self.pieces) < 2:
            return None
        return 1000 * (self.last - self.first) / (self.tokens - 1)

    def meets(self, limits: LatencyLimits | None) -> bool:
        """Whether this request counts toward goodput."""
        stated = limits.stated if limits else {}
        return all((getattr(self, metric) or 0) <= limit for metric, limit in stated.items())


def summarize(
    load: Load, rounds: Sequence[Sequence[Timing]], input_tokens: int, limits: LatencyLimits | None
) -> Level:
    """Return the figures of one level, whose rounds each sent requests of the same lengths."""
    pooled = [timing for timings in rounds for timing in timings]
    figures = [_round(timings, limits) for timings in rounds]
    rates = [each.tokens_per_second for each in figures]
    level = Level(
        **load.model_dump(),
        requests=len(rounds[0]),
        input_tokens=input_tokens,
        output_tokens=sum(timing.tokens for timing in rounds[0]),
        tokens_per_second=fmean(rates),
        noise_percent=margin_percent(fmean(rates), rates),
        requests_per_second=fmean(len(timings) / _seconds(timings) for timings in rounds),
        goodput=fmean(each.goodput for each in figures),
        ttft_ms=_latency(timing.ttft_ms for timing in pooled),
        tpot_ms=_pace(pooled),
        latency_ms=_latency(1000 * (timing.last - timing.sent) for timing in pooled),
        meets_limits=True,
        rounds=tuple(figures),
    )
    return level.model_copy(update={"meets_limits": not level.misses(limits)})


def _round(timings: Sequence[Timing], limits: LatencyLimits | None) -> Round:
    seconds, pace = _seconds(timings), _pace(timings)
    return Round(
        tokens_per_second=sum(timing.tokens for timing in timings) / seconds,
        goodput=sum(timing.meets(limits) for timing in timings) / seconds,
        ttft_ms=_latency(timing.ttft_ms for timing in timings).p90,
        tpot_ms=pace.p90 if pace else None,
    )


def _seconds(timings: Sequence[Timing]) -> float:
    return max(timing.last for timing in timings) - min(timing.sent for timing in timings)


def _pace(timings: Sequence[Timing]) -> Latency | None:
    known = [timing.tpot_ms for timing in timings if timing.tpot_ms is not None]
    return _latency(known) if known else None


def _latency(milliseconds: Iterable[float]) -> Latency:
    values = list(milliseconds)
    p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    return Latency(mean=fmean(values), p50=p50, p90=p90, p99=p99)
