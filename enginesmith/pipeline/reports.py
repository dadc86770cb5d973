"""A run's summary as a page, and getting a past run's report and logs from the store."""

import re
import shutil
from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.hashing import key_of
from enginesmith.pipeline.summary import RunSummary, StageResult, describe_release
from enginesmith.recipe.schema import Variant
from enginesmith.redaction import printable
from enginesmith.registry import Registry
from enginesmith.store import Record, Store
from enginesmith.values import check_name

SUMMARY_FILE = "summary.md"


def summary_markdown(summary: RunSummary) -> str:
    """Return the page for whoever is on call: the cause or the release, then every stage."""
    failed = next((result.label for result in summary.results if result.failure), None)
    if summary.failure:
        blocks = [f"## Failed in {_code(failed or 'plan')}", fenced(summary.failure.message)]
    else:
        blocks = [f"## Release {_code(describe_release(summary.document))}"]
    rows = [["Stage", "State", "Why it ran", "Seconds", "Worker"], ["---"] * 5]
    rows += map(_row, summary.results)
    blocks += ["\n".join(f"| {' | '.join(row)} |" for row in rows)] if summary.results else []
    facts = [
        summary.name,
        summary.variant_name,
        summary.target,
        f"{summary.started_at:%Y-%m-%d %H:%M %Z}",
        summary.id,
    ]
    blocks.append(_code(", ".join(str(fact) for fact in facts if fact)))
    blocks += ["### Warnings", fenced("\n".join(summary.warnings))] if summary.warnings else []
    return "\n\n".join(blocks) + "\n"


def _row(result: StageResult) -> list[str]:
    state = "**failed**" if result.failure else result.state
    seconds = "" if result.seconds is None else f"{result.seconds:,.1f}"
    cells = ["; ".join(map(_code, result.reasons)), seconds, _code(result.worker or "")]
    return [_code(result.label), state, *cells]


def _code(text: str) -> str:
    """Names and reasons are users' text, which Markdown leaves alone only inside a code span."""
    line = re.sub(r"[`|\n]", " ", printable(text))
    return f"`{line}`" if line else ""


def fenced(text: str) -> str:
    """Return text as a Markdown code block, which no part of it can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"


def find_runs(
    store: Store, name: str, run_id: str | None, variant: str | None = None
) -> list[RunSummary]:
    """Return the stored run of `name` with this id, or else its last run of each variant."""
    check_name(name, "NAME")
    if run_id:
        found = [_stored_run(store, name, "run", check_name(run_id, "--run"))]
    else:
        found = [last := _last_run(store, name, variant)]
        if last and last.variant and not variant:
            order = last.variant.order or Registry(store).catalog(name).order_with(
                last.variant.name, last.channel
            )
            found = [_last_run(store, name, each) for each in order]
    if runs := [run for run in found if run]:
        return runs
    which = f"run {run_id}" if run_id else f"run of the variant '{variant}'" if variant else "run"
    raise InputError(f"{store.location} has no {which} of '{name}'. Check the name and --store.")


def _stored_run(store: Store, name: str, kind: str, key: str) -> RunSummary | None:
    record = store.lookup(kind, key)
    return (
        RunSummary.model_validate(record.meta) if record and record.meta["name"] == name else None
    )


def _last_run(store: Store, name: str, variant: str | None) -> RunSummary | None:
    if run := _stored_run(store, name, "last-run", key_of([name, variant]) if variant else name):
        return run
    release = Registry(store).last(name, variant)  # `gc` took the run, or format 1 ran it
    if release is None or variant not in (None, release.variant):
        return None
    return RunSummary(
        id="unknown",
        name=name,
        variant=Variant(name=release.variant) if release.variant else None,
        started_at=release.created_at,
        target=release.target,
        release=release.id,
    )


def export_run(store: Store, summary: RunSummary, out: Path) -> Path:
    """Write a run's summary, logs and gate report into `out`. Return the page to read first."""
    (out / "logs").mkdir(parents=True, exist_ok=True)
    (out / SUMMARY_FILE).write_text(summary_markdown(summary), encoding="utf-8")
    for result in summary.results:
        if result.log:
            log = out / "logs" / f"{result.label.replace(' ', '-')}.log"
            log.write_text(result.log + "\n", encoding="utf-8", errors="replace")
    if (report := _gate_report(store, summary)) is None:
        return out / SUMMARY_FILE
    folder = store.materialize(report)
    for name in report.files:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, out / name)
    return out / "report.html"


def _gate_report(store: Store, summary: RunSummary) -> Record | None:
    """A run that found its release already made has that release's report."""
    if summary.report:
        return store.lookup(summary.report.kind, summary.report.key)
    release = summary.release and Registry(store).manifest(summary.name, summary.release)
    return store.lookup("validation", release.keys["validation"]) if release else None
