"""From a file or a mapping to a recipe that no longer depends on where it was read."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from enginesmith.errors import InputError
from enginesmith.files import read_text
from enginesmith.prompts import read_prompts
from enginesmith.recipe.parsing import MAX_RECIPE_BYTES, parse_yaml
from enginesmith.recipe.schema import Recipe

_MAX_PROBLEMS_SHOWN = 10


def read_recipe_file(path: Path) -> Any:
    return parse_yaml(read_text(path, MAX_RECIPE_BYTES), str(path))


def load_recipe(path: str | Path) -> Recipe:
    path = Path(path)
    return parse_recipe(read_recipe_file(path), path.absolute().parent, str(path))


def parse_recipe(data: Any, folder: Path, origin: str = "The recipe") -> Recipe:
    """Folders become absolute, starting at `folder`, and files of prompts are read in."""
    if not isinstance(data, dict):
        raise InputError(
            f"{origin} must be a mapping with at least `name` and `model`. "
            "`enginesmith init MODEL` writes one."
        )
    try:
        recipe = Recipe.model_validate(data)
    except ValidationError as error:
        problems = list(dict.fromkeys(map(_describe, error.errors())))[:_MAX_PROBLEMS_SHOWN]
        raise InputError("\n".join(f"{origin}: {problem}" for problem in problems)) from None
    return _with_prompts(recipe.with_sources(lambda source: source.located(folder)), folder)


def _describe(error: ErrorDetails) -> str:
    # Pydantic adds the branch of a union that it tried, such as "tuple[int, ...]".
    steps = [str(step) for step in error["loc"] if "[" not in str(step) and step != "str"]
    where = ".".join(steps)
    if error["type"] == "missing":
        return f"`{where}` is required. Add it."
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    else:
        wanted = "expected a mapping" if error["type"] == "model_type" else error["msg"]
        found = "nothing" if error["input"] is None else repr(error["input"])[:80]
        problem = f"{wanted.replace('Input should be', 'expected')}, found {found}."
    return f"{where}: {problem}" if where else problem


def _with_prompts(recipe: Recipe, folder: Path) -> Recipe:
    gate, quantization = recipe.gate, recipe.quantization
    if gate.prompts_file:
        prompts = (*gate.prompts, *read_prompts(folder / gate.prompts_file))
        gate = gate.model_copy(update={"prompts": prompts, "prompts_file": None})
    if quantization and isinstance(quantization.calibration, str):
        path = folder / quantization.calibration
        samples = tuple(read_prompts(path))
        if not all(isinstance(sample, str) for sample in samples):
            raise InputError(f"{path} holds token ids. Calibration prompts must be text.")
        quantization = quantization.model_copy(update={"calibration": samples})
    return recipe.model_copy(update={"gate": gate, "quantization": quantization})
