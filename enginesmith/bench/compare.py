"""Compares two benchmarks, and decides whether a release is too slow to publish."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from enginesmith.bench.noise import Change, margin_percent
from enginesmith.bench.result import METRIC_NAMES, BenchResult, Level
from enginesmith.bench.settings import BenchSettings
from enginesmith.errors import GateError

log = logging.getLogger(__name__)

_FULL_BATCHES = "full batches"


def change(old: Level, new: Level, metric: str) -> Change | None:
    """Return how one of `METRIC_NAMES` changed. None if a level lacks it, or it was zero."""
    before, after = old.figure(metric), new.figure(metric)
    if not before or after is None:
        return None
    series = [
        [value for each in level.rounds if (value := getattr(each, metric)) is not None]
        for level in (old, new)
    ]
    return Change(before, after, 100 * (after / before - 1), margin_percent(before, *series))


def lead(new: BenchResult, old: BenchResult) -> Change | None:
    """Return the change in goodput between the results' best levels. None if either has none."""
    if old.best_level and new.best_level:
        return change(old.best_level, new.best_level, "goodput")
    return None


def difference(old: BenchResult, new: BenchResult) -> str | None:
    """Return why no figure of one result can be compared with the other's, if that is so."""
    if old.tool != new.tool:
        return f"the loads differ, with another tool: {old.tool} against {new.tool}"
    if old.dataset != new.dataset:
        return f"the loads differ, with another dataset: {_requests(old)} against {_requests(new)}"
    if not set(_labels(old)) & set(_labels(new)):
        return f"the loads differ: {', '.join(_labels(old))} against {', '.join(_labels(new))}"
    return None


def comparison(old: BenchResult, new: BenchResult) -> dict[str, Any]:
    """Return the changes at each load that two results share, and notes on what was left out."""
    if reason := difference(old, new):
        return {"changes": [], "notes": [f"Speed was not compared: {reason}."]}
    changes = [
        {"load": label, "metric": metric, **asdict(each), "beyond_noise": each.beyond_noise}
        for label, metric, each in _changes(old, new)
    ]
    notes = [*_unshared(old, new)]
    if old.gpu != new.gpu:
        notes.append(f"The GPUs differ: {old.gpu} against {new.gpu}.")
    if old.limits != new.limits:
        notes.append("Goodput was not compared: the limits differ.")
    return {"changes": changes, "notes": notes}


def comparison_text(compared: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each change and note of a `comparison`."""
    for row in compared["changes"]:
        each = Change(row["old"], row["new"], row["percent"], row["noise_percent"])
        unit = {"tokens_per_second": "tokens/s", "goodput": "requests/s"}.get(row["metric"], "ms")
        is_noise = each.noise_percent is not None and not each.beyond_noise
        yield (
            f"{row['load']}: {METRIC_NAMES[row['metric']]} {each.old:,.1f} -> {each.new:,.1f} "
            f"{unit}, {each}{', within the noise' if is_noise else ''}"
        )
    yield from compared["notes"]


def check_speed(result: BenchResult, baseline: BenchResult | None, settings: BenchSettings) -> None:
    """Raise GateError if `result` misses its limits, or is too far below a like baseline."""
    if misses := result.misses:
        raise GateError(
            f"The release misses its latency limits on {result.gpu}. {' '.join(misses)} Make it "
            "faster, lower the load, raise benchmark.limits, or measure again with --revalidate."
        )
    if (limit := settings.max_slowdown_percent) is None:
        return
    if baseline is None:
        log.warning("Speed was not compared: the channel has no release measured on this GPU.")
    elif result.gpu != baseline.gpu:
        log.warning("Speed was not compared: the current release was measured with another gpu.")
    elif reason := difference(baseline, result):
        log.warning("Speed was not compared with the current release's: %s.", reason)
    else:
        _check_slowdown(baseline, result, limit)


def _check_slowdown(baseline: BenchResult, result: BenchResult, limit: float) -> None:
    for note in _unshared(baseline, result):
        log.warning("%s", note)
    for label, metric, each in _changes(baseline, result):
        if metric != "tokens_per_second":
            continue
        if round(-each.percent, 6) <= limit:
            log.info("Throughput at %s, against the current release's: %s", label, each)
            continue
        noise = "unknown" if each.noise_percent is None else f"± {each.noise_percent:.1f}%"
        slower = (
            f"At {label}, the engine makes {each.new:,.1f} tokens/s on {result.gpu}, "
            f"{-each.percent:.1f}% slower (noise {noise}) than the current release's "
            f"{each.old:,.1f}; the recipe allows {limit:g}%."
        )
        if each.noise_percent is None or each.beyond_noise:
            raise GateError(
                f"{slower} Undo the change, raise benchmark.max_slowdown_percent, or measure "
                "again with --revalidate."
            )
        log.warning("%s That is within the noise. Raise benchmark.rounds to be sure.", slower)


def _changes(old: BenchResult, new: BenchResult) -> Iterator[tuple[str, str, Change]]:
    """Yield the load, the metric and its change, for two results without a `difference`."""
    if not old.levels:
        before, after = old.tokens_per_second, new.tokens_per_second
        percent = 100 * (after / before - 1)
        yield _FULL_BATCHES, "tokens_per_second", Change(before, after, percent, None)
    has_goodput = new.limits and new.limits == old.limits
    metrics = [metric for metric in METRIC_NAMES if metric != "goodput" or has_goodput]
    earlier = {level.label: level for level in old.levels}
    for level in new.levels:
        for metric in metrics if level.label in earlier else ():
            if each := change(earlier[level.label], level, metric):
                yield level.label, metric, each


def _unshared(old: BenchResult, new: BenchResult) -> Iterator[str]:
    for which, one, other in (("old", old, new), ("new", new, old)):
        if alone := [label for label in _labels(one) if label not in _labels(other)]:
            yield f"The loads differ: only the {which} release was measured at {', '.join(alone)}."


def _labels(result: BenchResult) -> list[str]:
    return [level.label for level in result.levels] or [_FULL_BATCHES]


def _requests(result: BenchResult) -> str:
    mean_in, mean_out = (n / result.requests for n in (result.input_tokens, result.output_tokens))
    return (
        f"{result.requests} requests of about {mean_in:,.0f} + {mean_out:,.0f} tokens over "
        f"{result.task_ids} task ids"
    )
