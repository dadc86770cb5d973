"""The recipes of a run over a whole folder, and what became of each."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from enginesmith.errors import EnginesmithError, InputError
from enginesmith.machine import Target
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.recipe import Recipe, load_variants
from enginesmith.toolchains import load_toolchain

Row = dict[str, str]

_LONGEST_DETAIL = 500


def load_recipes(paths: list[Path]) -> dict[Path, list[Recipe] | Failure]:
    """Read every file's variants. Files that build one name for the same target all fail."""
    loaded: dict[Path, list[Recipe] | Failure] = {}
    by_pointer: dict[tuple[str, Target], set[Path]] = {}
    for path in paths:
        try:
            loaded[path] = recipes = load_variants(path)
        except EnginesmithError as error:
            loaded[path], recipes = Failure.of(error), []
        for recipe in recipes:
            with suppress(EnginesmithError):  # planning reports it, for that variant alone
                target = load_toolchain(recipe.toolchain).target
                by_pointer.setdefault((recipe.name, target), set()).add(path)
    for (name, target), clashing in by_pointer.items():
        if len(clashing) > 1:
            clash = InputError(
                f"{' and '.join(sorted(path.name for path in clashing))} each build '{name}' for "
                f"{target}, and would replace each other's releases. Make them `variants` of one "
                "recipe, or give each its own name."
            )
            loaded |= dict.fromkeys(clashing, Failure.of(clash))
    return loaded


def describe(recipe: Path, run: RunSummary | Failure) -> Row:
    """Return the row of one recipe or variant, from its run or from why it could not be planned."""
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
    variant = isinstance(run, RunSummary) and run.variant_name
    row = {"recipe": recipe.name, "variant": variant or "", "outcome": outcome}
    return row | {"release": release, "detail": detail}


def _shortened(message: str) -> str:
    """The last line stays whole, because it names the command that gets the report."""
    start, _, last = message.rpartition("\n")
    return f"{start[:_LONGEST_DETAIL]}\n{last}" if start else last[:_LONGEST_DETAIL]


def digest(rows: list[Row]) -> tuple[str, str]:
    """A headline, and a line for each recipe that was not left unchanged."""
    counts = Counter(row["outcome"] for row in rows)
    names = ("rebuilt", *(["moved"] if counts["moved"] else []), "unchanged", "failed")
    headline = ", ".join(f"{counts[name]} {name}" for name in names)
    lines = [": ".join(filter(None, row.values())) for row in rows if row["outcome"] != "unchanged"]
    return headline, "\n".join(lines)
