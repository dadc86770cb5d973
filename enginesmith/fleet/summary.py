"""What a run over many recipes did."""

from collections import Counter
from pathlib import Path

from enginesmith.pipeline.job import Job
from enginesmith.redaction import redact

Row = dict[str, str]

_LONGEST_DETAIL = 500


def describe(recipe: Path, ending: Job | Exception) -> Row:
    if isinstance(ending, Exception):
        outcome, release, detail = "failed", "", redact(str(ending))[:_LONGEST_DETAIL]
    else:
        assert ending.release is not None
        ran = [stage for stage, state in ending.summary.items() if state == "ran"]
        outcome = "rebuilt" if ran else "moved" if ending.channel == "moved" else "unchanged"
        release = ending.release.id[:12]
        notes = [f"ran {', '.join(ran)}"] if ran else []
        if ending.channel != "unchanged":
            notes.append(f"{ending.options.channel} {ending.channel}")
        detail = "; ".join(notes)
    return {"recipe": recipe.name, "outcome": outcome, "release": release, "detail": detail}


def digest(rows: list[Row]) -> tuple[str, str]:
    """A headline, and a line for each recipe that was not left unchanged."""
    counts = Counter(row["outcome"] for row in rows)
    names = ("rebuilt", *(["moved"] if counts["moved"] else []), "unchanged", "failed")
    headline = ", ".join(f"{counts[name]} {name}" for name in names)
    changed = (row for row in rows if row["outcome"] != "unchanged")
    return headline, "\n".join(f"{r['recipe']}: {r['outcome']}: {r['detail']}" for r in changed)
