"""The report as text: for a terminal, and as Markdown for a Prefect artifact."""

import re
from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from enginesmith.gate.render.grid import STATUS_WORDS, cell, grid, heading
from enginesmith.gate.report import Report, RuntimeReport
from enginesmith.redaction import printable

# An underscore within a word, as in k_proj, means nothing.
_MARKDOWN = r"[\\`*\[\]<>&|#~$@]|\b_|_\b|:(?=/)|(?<=www)\."
_STYLES = {
    "passed": "green",
    "wrong": "bold red",
    "could_not_run": "bold yellow",
    "not_shown": "bold yellow",
    "skipped": "dim",
}


def terminal(report: Report) -> RenderableType:
    """Return the grid of checks, then the causes, and the verdict last."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("check (largest regret)")
    for name, runtime in report.runtimes.items():
        table.add_column(Text(heading(name, runtime)))
    for row in grid(report):
        cells = [Text(cell(check), _STYLES[check.status] if check else "") for check in row.checks]
        table.add_row(Text(row.name), *cells)
    lines: list[RenderableType] = []
    for name, runtime in report.runtimes.items():
        for label, words in _remarks(name, runtime):
            style = _STYLES[runtime.verdict] if label == name else "dim"
            indent = "" if label == name else "  "
            lines.append(Text.assemble((f"{indent}{label}: ", style), printable(words)))
    lines += map(Text, report.notes)
    verdict = (STATUS_WORDS[report.status], _STYLES[report.status])
    title = Text.assemble(printable(f"{report.title} ({report.engine}): "), verdict)
    return Group(table, *lines, title)


def markdown(report: Report) -> str:
    """Return the verdict and its causes, then the grid of checks and the rule."""
    names = [heading(name, runtime) for name, runtime in report.runtimes.items()]
    rows = [["check (largest regret)", *names, "covered"]]
    rows += [[row.name, *map(cell, row.checks), row.covered] for row in grid(report)]
    table = [f"| {' | '.join(map(_escaped, row))} |" for row in rows]
    table.insert(1, "|" + " --- |" * len(rows[0]))
    blocks = [f"## {_escaped(report.title)}: {STATUS_WORDS[report.status]}"]
    for name, runtime in report.runtimes.items():
        remarks = [f"- **{label}:** {_escaped(words)}" for label, words in _remarks(name, runtime)]
        blocks += ["\n".join(remarks)] if remarks else []
    blocks += [*map(_escaped, report.notes), "\n".join(table)]
    return "\n\n".join([*blocks, _escaped(f"{report.engine}. {report.rule}")]) + "\n"


def _remarks(name: str, runtime: RuntimeReport) -> Iterator[tuple[str, str]]:
    """Yield labelled lines. One that is labelled with the runtime's name starts a paragraph."""
    for found in runtime.findings:
        yield name, found.summary
        yield "evidence", found.evidence
        if found.stage:
            yield "at fault", f"the {found.stage}. {found.stage_evidence}"
        yield "fix", found.fix
    if runtime.findings:
        yield from runtime.checks_by_outcome().items()
    samples = (sample for check in runtime.checks.values() for sample in check.samples)
    for sample in samples:
        if (bad := sample.first_bad) is not None:
            before = "".join(sample.pieces[:bad])[-60:]
            place = f"after {before!r}" if bad else "at the start"
            wrote = f"{sample.pieces[bad]!r} instead of {sample.expected!r}"
            yield "first bad token", f"{sample.id}, {place}: {wrote}"
            break
    if runtime.findings and runtime.reproduce:
        yield "reproduce", runtime.reproduce
    if runtime.acceptance_rate is not None:
        yield name, f"{runtime.acceptance_rate:.0%} of the draft's tokens were accepted."


def _escaped(text: str) -> str:
    """Escape Markdown with backslashes, since Prefect's UI shows numeric entities as they are."""
    return re.sub(_MARKDOWN, r"\\\g<0>", printable(text).replace("\n", " "))
