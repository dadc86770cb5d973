"""The recipes of a run over a whole folder, and what became of each."""

from collections import Counter
from pathlib import Path

from enginesmith.errors import EnginesmithError, InputError
from enginesmith.machine import Target
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.recipe import Recipe, load_recipe
from enginesmith.toolchains import load_toolchain

Row = dict[str, str]

_LONGEST_DETAIL = 500


def load_recipes(paths: list[Path]) -> dict[Path, Recipe | Failure]:
    """Read every recipe. Files that would move the same channel pointer all fail."""
    loaded: dict[Path, Recipe | Failure] = {}
    by_pointer: dict[tuple[str, Target], list[Path]] = {}
    for path in paths:
        try:
            loaded[path] = recipe = load_recipe(path)
            target = load_toolchain(recipe.toolchain).target
            by_pointer.setdefault((recipe.name, target), []).append(path)
        except EnginesmithError as error:
            loaded[path] = Failure.of(error)
    for (name, target), clashing in by_pointer.items():
        if len(clashing) > 1:
            clash = InputError(
                f"{' and '.join(path.name for path in clashing)} each build '{name}' for {target}, "
                "and a channel holds one release for that. Give each its own name."
            )
            loaded |= dict.fromkeys(clashing, Failure.of(clash))
    return loaded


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
            was = run.previous_release and run.previous_release[:12]
            where = f" {'from' if run.channel_outcome == 'moved' else 'at'} {was}" if was else ""
            notes.append(f"{run.channel} {run.channel_outcome}{where}")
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
    lines = [
        ": ".join(filter(None, (row["recipe"], row["outcome"], row["release"], row["detail"])))
        for row in rows
        if row["outcome"] != "unchanged"
    ]
    return headline, "\n".join(lines)
