"""The report as one HTML page that loads nothing and runs no script."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from markupsafe import Markup

from enginesmith.files import write_atomically, write_json
from enginesmith.gate.render.grid import STATUS_WORDS, cell, grid, heading
from enginesmith.gate.render.templating import page_template
from enginesmith.gate.report import Report, RuntimeReport, Sample
from enginesmith.redaction import printable, redact_document

WIDTH, HEIGHT = 1000, 130
_LOWEST_POWER, _HIGHEST_POWER = -3, 2


@dataclass(frozen=True)
class Plot:
    """Regret on a log scale, with every answer's tokens laid end to end."""

    bars: list[tuple[float, float, bool, str]]
    """Left, top, whether it is bad, and a tooltip."""
    bar_width: float
    limit: str
    """The points of a polyline."""
    sections: list[tuple[float, float, str]]
    """Left, width and name of each check."""
    ticks: list[tuple[float, str]]


def write_report(report: Report, folder: Path) -> None:
    """Write report.json and report.html into a folder, without any secret that they hold."""
    report = Report.model_validate(redact_document(report.model_dump(mode="json")))
    write_json(folder / "report.json", report.model_dump(mode="json"))
    write_atomically(folder / "report.html", _html(report).encode(errors="replace"))


def _html(report: Report) -> str:
    return page_template("enginesmith.gate.render", "report.html.j2", finalize=_shown).render(
        report=report,
        rows=grid(report),
        answers=_side_by_side(report),
        plots={name: _plot(runtime) for name, runtime in report.runtimes.items()},
        words=STATUS_WORDS,
        cell=cell,
        heading=heading,
        width=WIDTH,
        height=HEIGHT,
    )


def _shown(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _side_by_side(report: Report) -> dict[str, list[list[Sample | None]]]:
    """For each check and request, every runtime's answer."""
    found: dict[str, dict[str, list[Sample | None]]] = {}
    for column, runtime in enumerate(report.runtimes.values()):
        for check in runtime.checks.values():
            for sample in check.samples:
                requests = found.setdefault(check.name, {})
                requests.setdefault(sample.id, [None] * len(report.runtimes))[column] = sample
    return {name: list(requests.values()) for name, requests in found.items()}


def _plot(runtime: RuntimeReport) -> Plot | None:
    checks = runtime.checks.values()
    total = sum(len(sample.regrets) for check in checks for sample in check.samples)
    if not total:
        return None
    step, left = WIDTH / total, 0.0
    bars, points, sections = [], [], []
    for check in checks:
        start = left
        for sample in check.samples:
            for at, (regret, limit) in enumerate(zip(sample.regrets, sample.limits, strict=True)):
                if regret:
                    tip = f"{sample.id}, token {at + 1} {sample.pieces[at]!r}: {regret:g}"
                    bad = regret > limit or at == sample.first_bad
                    bars.append((round(left, 1), min(_top(regret), HEIGHT - 2), bad, tip))
                points.append(f"{left + step / 2:.1f},{_top(limit)}")
                left += step
        if left > start:
            sections.append((round(start, 1), round(left - start, 1), check.name))
    powers = range(_LOWEST_POWER, _HIGHEST_POWER + 1)
    ticks = [(_top(10.0**power), f"{10.0**power:g}") for power in powers]
    return Plot(bars, round(max(step * 0.8, 1.2), 1), " ".join(points), sections, ticks)


def _top(value: float) -> float:
    share = (math.log10(value) - _LOWEST_POWER) / (_HIGHEST_POWER - _LOWEST_POWER)
    return round(HEIGHT * (1 - min(max(share, 0), 1)), 1)
