"""What a run over many recipes did."""

from collections import Counter
from pathlib import Path

from enginesmith.pipeline.summary import Failure, RunSummary

Row = dict[str, str]

_LONGEST_DETAIL = 500


def describe(recipe: Path, run: RunSummary | Failure) -> Row:
    """Return the row of one recipe, from its run or from why it could not be planned."""
    failure = run if isinstance(run, Failure) else run.failure
    if failure:
        outcome, release, detail = "failed", "", _shortened(failure.message)
    else:
        assert isinstance(run, RunSummary)
        ran = [stage for stage, state in run.states.items() if state == "ran"]
        outcome = "rebuilt" if ran else "moved" if run.channel_outcome == "moved" else "unchanged"
        release = str(run.release)[:12]
        notes = [f"ran {', '.join(ran)}"] if ran else []
        if run.channel_outcome != "unchanged":
            notes.append(f"{run.channel} {run.channel_outcome}")
        detail = "; ".join(notes)
    return {"recipe": recipe.name, "outcome": outcome, "release": release, "detail": detail}


def _shortened(message: str) -> str:
    """The last line stays whole, because it names the command that gets the report."""
    start, _, last = message.rpartition("\n")
    return f"{start[:_LONGEST_DETAIL]}\n{last}" if start else last[:_LONGEST_DETAIL]


def digest(rows: list[Row]) -> tuple[str, str]:
    """A headline, and a line for each recipe that was not left unchanged."""
    counts = Counter(row["outcome"] for row in rows)
    names = ("rebuilt", *(["moved"] if counts["moved"] else []), "unchanged", "failed")
    headline = ", ".join(f"{counts[name]} {name}" for name in names)
    changed = (row for row in rows if row["outcome"] != "unchanged")
    return headline, "\n".join(f"{r['recipe']}: {r['outcome']}: {r['detail']}" for r in changed)
