"""The winning candidate, written as a recipe file."""

import os
from pathlib import Path
from typing import Any

import yaml

from enginesmith.recipe.variants import lay_over, split_variants
from enginesmith.redaction import printable
from enginesmith.tuning.result import Tuning

# Where a recipe or a variant can name a file or a folder. "*" stands for any adapter's name.
_PATHS = (
    ("model",),
    ("draft",),
    ("draft", "model"),
    ("adapters", "*"),
    ("adapters", "*", "source"),
    ("validate", "prompts_file"),
    ("benchmark", "prompts_file"),
    ("quantization", "calibration"),
)


def winning_recipe(tuning: Tuning, data: dict[str, Any], source: Path, folder: Path) -> str:
    """Return the text of a recipe for `folder`: the `data` of `source`, with the best keys."""
    best = tuning.best
    assert best is not None
    if tuning.of_variants:
        data = lay_over(split_variants(data, str(source))[1][best.name], best.keys)
    elif tuning.variant:
        data = lay_over(data, {"variants": {tuning.variant: {}}})
        variant = lay_over(data["variants"][tuning.variant], best.keys)
        data["variants"][tuning.variant] = variant
    else:
        data = lay_over(data, best.keys)
    for path in (*_PATHS, *(("variants", "*", *path) for path in _PATHS)):
        data = _moved(data, path, source.absolute().parent, folder)
    notes = [f"Written by `enginesmith tune` from {source.name}.", tuning.headline, *best.changes]
    header = "".join(f"# {line}\n" for note in notes for line in printable(note).splitlines())
    return header + yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=100)


def _moved(value: Any, path: tuple[str, ...], old: Path, new: Path) -> Any:
    """Return `value` with its relative path at `path` starting from `new` instead of `old`."""
    if path:
        if not isinstance(value, dict):
            return value
        return {
            key: _moved(inner, path[1:], old, new) if path[0] in (key, "*") else inner
            for key, inner in value.items()
        }
    if isinstance(value, str) and not Path(value).is_absolute() and os.path.exists(old / value):  # noqa: PTH110 - never raises
        moved = os.path.relpath(old.resolve() / value, new.resolve())
        return moved if moved.startswith("../") else f"./{moved}"
    return value
