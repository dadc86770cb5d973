"""A tuning as a table, and as one HTML page that loads nothing and runs no script."""

import math
from dataclasses import dataclass
from typing import Any

from enginesmith.bench.result import METRIC_NAMES, Level
from enginesmith.gate.render.templating import page_template
from enginesmith.redaction import redact_document
from enginesmith.tuning.result import MIN_LEAD_PERCENT, Candidate, Tuning

WIDTH, HEIGHT = 460, 290

COLUMNS = ("Candidate", "Outcome", "Load", "Tokens/s", "Goodput", "Gain", "TTFT ms", "TPOT ms")
_MOST_TICKS = 6


@dataclass(frozen=True)
class Axis:
    """A linear scale from zero, with round ticks."""

    ticks: list[float]

    @classmethod
    def up_to(cls, highest: float) -> "Axis":
        power = 10 ** math.floor(math.log10(highest / _MOST_TICKS))
        step = next(n * power for n in (1, 2, 5, 10) if n * power * _MOST_TICKS >= highest)
        return cls([n * step for n in range(math.ceil(highest / step) + 1)])

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        return max(0, value) / self.ticks[-1]


@dataclass(frozen=True)
class Plot:
    """Throughput against one kind of latency, with a line for each candidate."""

    title: str
    latency: Axis
    throughput: Axis
    limit: float | None
    lines: list[tuple[int, Candidate, list[tuple[float, Level]]]]
    """The candidate's number, and the latency at each of its loads."""


def row(candidate: Candidate) -> list[str]:
    """Return a candidate's cells under `COLUMNS`. Its times are 90th percentiles."""
    cells = [candidate.name, str(candidate.outcome)]
    if (level := candidate.level) is None:
        return cells + [""] * (len(COLUMNS) - len(cells))
    times = [level.figure(metric) for metric in ("ttft_ms", "tpot_ms")]
    cells += [level.label, f"{level.tokens_per_second:,.1f}", f"{level.goodput:,.2f}"]
    return [*cells, str(candidate.gain or ""), *(f"{t:,.1f}" if t else "" for t in times)]


def duration(seconds: float) -> str:
    """Return a time in the unit that suits it."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def cost(tuning: Tuning) -> str:
    """Return what the candidates cost, in a sentence."""
    return (
        f"GPU time spent: {duration(tuning.gpu_seconds)}. The stages took "
        f"{duration(tuning.wall_seconds)} in all, counting what earlier runs had cached."
    )


def document(tuning: Tuning) -> dict[str, Any]:
    """Return what `tune --json` prints, and the flow returns."""
    return {
        **tuning.model_dump(mode="json", include={"name", "variant", "target", "candidates"}),
        "best": tuning.best and tuning.best.model_dump(mode="json"),
        "gpu_seconds": tuning.gpu_seconds,
        "wall_seconds": tuning.wall_seconds,
    }


def table(tuning: Tuning) -> str:
    """Return the candidates as plain text, with why each lost."""
    rows = [list(COLUMNS), *map(row, tuning.candidates)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows] + [""]
    for each in tuning.candidates:
        if notes := [*filter(None, ["; ".join(each.changes), each.reason])]:
            lines.append(f"{each.name}: {'. '.join(notes)}")
    return "\n".join([*lines, "", tuning.headline, cost(tuning)])


def page(tuning: Tuning) -> str:
    """Return the HTML page, without any secret that a failure's message held."""
    tuning = Tuning.model_validate(redact_document(tuning.model_dump(mode="json")))
    return page_template("enginesmith.tuning", "tuning.html.j2").render(
        tuning=tuning,
        plots=[plot for metric in ("ttft_ms", "tpot_ms") if (plot := _plot(tuning, metric))],
        columns=COLUMNS,
        row=row,
        duration=duration,
        cost=cost(tuning),
        min_lead=MIN_LEAD_PERCENT,
        width=WIDTH,
        height=HEIGHT,
    )


def _plot(tuning: Tuning, metric: str) -> Plot | None:
    lines, limit = [], None
    for number, each in enumerate(tuning.candidates):
        if each.benchmark and each.outcome != "not comparable":
            levels = each.benchmark.levels
            lines.append((number, each, [(ms, at) for at in levels if (ms := at.figure(metric))]))
            limit = getattr(each.benchmark.limits, metric, None)
    if not (points := [point for _, _, line in lines for point in line]):
        return None
    slowest = max(ms for ms, _ in points)
    if limit and limit > 3 * slowest:  # it would crowd the points into a corner
        limit = None
    fastest = max(at.tokens_per_second * (1 + (at.noise_percent or 0) / 100) for _, at in points)
    latency = Axis.up_to(1.02 * max(slowest, limit or 0))
    return Plot(METRIC_NAMES[metric], latency, Axis.up_to(fastest), limit, lines)
