"""The runtime-by-check grid that every form of the report shows."""

from dataclasses import dataclass

from enginesmith.gate.report import Check, Report, RuntimeReport

STATUS_WORDS = {
    "passed": "passed",
    "wrong": "WRONG",
    "could_not_run": "COULD NOT RUN",
    "not_shown": "NOT SHOWN",
    "skipped": "skipped",
}


@dataclass(frozen=True)
class Row:
    """One check across all runtimes."""

    name: str
    checks: list[Check | None]
    """One for each runtime."""
    covered: str


def grid(report: Report) -> list[Row]:
    """Return a row for each check, with what it covered."""
    by_runtime = {name: runtime.checks for name, runtime in report.runtimes.items()}
    rows = []
    for name in dict.fromkeys(name for checks in by_runtime.values() for name in checks):
        sharing: dict[str, list[str]] = {}
        for runtime, checks in by_runtime.items():
            if name in checks:
                sharing.setdefault(checks[name].detail, []).append(runtime)
        lines = (f"{', '.join(runtimes)}: {detail}." for detail, runtimes in sharing.items())
        covered = "\n".join(lines if len(sharing) > 1 else sharing)
        rows.append(Row(name, [checks.get(name) for checks in by_runtime.values()], covered))
    return rows


def heading(name: str, runtime: RuntimeReport) -> str:
    """Return the title of a runtime's column."""
    return f"{name} (advisory)" if runtime.advisory else name


def cell(check: Check | None) -> str:
    """Return a check's status and largest regret, as the grid shows them."""
    if check is None:
        return "-"
    regret = (
        ""
        if check.max_regret is None or check.status == "skipped"
        else f" ({check.max_regret:.3g})"
    )
    return STATUS_WORDS[check.status] + regret
