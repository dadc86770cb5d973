"""From a file or a mapping to a recipe that no longer depends on where it was read."""

import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from enginesmith.errors import InputError, did_you_mean
from enginesmith.files import read_text
from enginesmith.gpus import find_gpu
from enginesmith.mistakes import MAX_SHOWN, all_mistakes, checking, mistake
from enginesmith.prompts import checked_prompts, read_prompts
from enginesmith.recipe.parsing import MAX_RECIPE_BYTES, parse_yaml
from enginesmith.recipe.schema import Recipe, Variant
from enginesmith.recipe.variants import split_variants
from enginesmith.sources.locations import Reference
from enginesmith.toolchains.flags import interpret_flags, read_flags
from enginesmith.toolchains.settings import MAX_CALIBRATION_PROMPTS
from enginesmith.values import UnknownKeyError

# What takes the place of a wrong value while the rest is checked, where the default would mislead.
_STAND_INS: dict[tuple[int | str, ...], str] = {
    ("name",): "unnamed",
    ("toolchain", "name"): "tensorrt_llm",
}
_MAX_ROUNDS = 5

Check = Callable[[Recipe], object]


def read_recipe_file(path: Path) -> Any:
    """The data in a recipe's file, before it is validated."""
    return parse_yaml(read_text(path, MAX_RECIPE_BYTES), str(path))


def load_recipe(path: str | Path) -> Recipe:
    """The recipe in a file. Its relative paths start at the file's folder."""
    path = Path(path)
    return parse_recipe(read_recipe_file(path), path.absolute().parent, str(path))


def load_variants(
    path: str | Path, only: str | None = None, check_further: Check | None = None
) -> list[Recipe]:
    """A recipe for each of a file's variants, or for `only` one; or else the file's one recipe.

    `check_further` is given what is left of a recipe that has mistakes, to find the others.
    """
    path = Path(path)
    data = read_recipe_file(path)
    return parse_variants(data, path.absolute().parent, str(path), only, check_further)


def parse_variants(
    data: Any,
    folder: Path,
    origin: str = "The recipe",
    only: str | None = None,
    check_further: Check | None = None,
) -> list[Recipe]:
    """The recipes in data that has been read, as `load_variants` gives those in a file."""

    def parsed(data: Any, variant: Variant | None) -> Recipe:
        with all_mistakes() as mistakes:
            recipe = parse_recipe(data, folder, origin, variant)
            if mistakes and check_further:
                check_further(recipe)
        return recipe

    base, variants = split_variants(data, origin)
    if only is not None and only not in variants:
        raise InputError(f"{origin} has no variant '{only}'.{did_you_mean(only, variants)}")
    if not variants:
        return [parsed(base, None)]
    recipes, found = [], dict[str, list[str]]()
    for name in [only] if only else variants:
        try:
            recipes.append(parsed(variants[name], Variant(name=name, order=tuple(variants))))
        except InputError as error:
            for message in str(error).split("\n"):
                found.setdefault(message, []).append(name)
    # What is wrong in every variant is said once.
    problems = [
        message if len(where) == len(variants) > 1 else f"variant {', '.join(where)}: {message}"
        for message, where in found.items()
    ]
    if not problems and len({recipe.toolchain.name for recipe in recipes}) > 1:
        problems.append(
            f"{origin}: its variants use both torch and tensorrt_llm, and a name holds the engines "
            "of one toolchain. Give those of the other a recipe of their own."
        )
    if problems:
        raise InputError("\n".join(problems[:MAX_SHOWN]))
    return recipes


def parse_recipe(
    data: Any, folder: Path, origin: str = "The recipe", variant: Variant | None = None
) -> Recipe:
    """The recipe in `data`, with its folders made absolute from `folder` and its prompts read in.

    Within `all_mistakes`, a recipe with mistakes is returned without its wrong values, so that
    planning can check the rest.
    """
    if not isinstance(data, dict):
        raise InputError(
            f"{origin} must be a mapping with at least `name` and `model`. "
            "`enginesmith init MODEL` writes one."
        )
    if data.get("variant") is not None:
        raise InputError(f"{origin}: unknown key 'variant'. Did you mean 'variants'?")
    if "variants" in data:
        raise InputError(f"{origin} has `variants`, and only one recipe can be used here.")
    with all_mistakes():
        recipe = _located(_with_prompts(_validated(data, origin), folder), folder)
        return recipe.model_copy(update={"variant": variant}) if variant else recipe


def check_without_model(recipe: Recipe) -> None:
    """Report the mistakes in the flags and the GPU's name, for when the model cannot be read."""
    interpret_flags(read_flags(recipe.build))
    gpu = recipe.toolchain.gpu
    if gpu and recipe.toolchain.name == "tensorrt_llm":
        with checking("toolchain.gpu: "):
            find_gpu(gpu)


def _validated(data: dict[str, Any], origin: str) -> Recipe:
    for round_ in range(_MAX_ROUNDS):
        try:
            return Recipe.model_validate(data)
        except ValidationError as error:
            problems = error.errors()
        # What is missing later was removed here, or is the key that a misspelt one stands for.
        meant = {(*p["loc"][:-1], _meant_key(p)) for p in problems[:MAX_SHOWN]}
        shown = [p for p in problems if p["type"] != "missing" or not (round_ or p["loc"] in meant)]
        messages = [f"{origin}: {_describe(problem)}" for problem in shown[:MAX_SHOWN]]
        if len(problems) > MAX_SHOWN:
            raise InputError("\n".join([*messages, f"And {len(problems) - MAX_SHOWN:,} more."]))
        mistake(*messages)
        data = deepcopy(data)
        for problem in problems:
            if problem["type"] != "missing" or problem["loc"] not in meant:
                _set_aside(data, problem)
    raise InputError(f"{origin} cannot be checked further until that is mended.")


def _meant_key(problem: ErrorDetails) -> str | None:
    cause = problem.get("ctx", {}).get("error")
    return cause.nearest if isinstance(cause, UnknownKeyError) else None


def _set_aside(data: dict[str, Any], problem: ErrorDetails) -> None:
    """Remove the wrong value, or move that of a misspelt key to the key that was meant."""
    section, path = data, list[Any]()
    for step in problem["loc"]:
        inner = section[path[-1]] if path else data
        if not isinstance(inner, dict) or step not in inner:
            break
        section = inner
        path.append(step)
    was_reached = tuple(path) == problem["loc"]
    if problem["loc"] in _STAND_INS and (was_reached or not path):
        section[str(problem["loc"][-1])] = _STAND_INS[problem["loc"]]
    elif path and (was_reached or section[path[-1]] is not None):
        value = section.pop(path[-1])
        if was_reached and (meant := _meant_key(problem)):
            section.setdefault(meant, value)


def _describe(problem: ErrorDetails) -> str:
    # Pydantic adds the branch of a union that it tried, such as "tuple[int, ...]".
    steps = [str(step) for step in problem["loc"] if "[" not in str(step) and step != "str"]
    cause = problem.get("ctx", {}).get("error")
    if problem["type"] == "missing":
        return f"`{'.'.join(steps)}` is required. Add it."
    if isinstance(cause, UnknownKeyError):
        steps, text = steps[:-1], f"{cause}{did_you_mean(cause.key, cause.known)}"
    elif problem["type"] == "value_error":
        text = str(cause)
    elif problem["type"] in ("too_long", "string_too_long"):
        limit = problem["ctx"]["max_length"]
        text = f"its length is {len(problem['input']):,}, over the limit of {limit:,}."
    else:
        wanted = "expected a mapping" if problem["type"] == "model_type" else problem["msg"]
        found = "nothing" if problem["input"] is None else repr(problem["input"])[:80]
        text = f"{wanted.replace('Input should be', 'expected')}, found {found}."
    return f"{'.'.join(steps)}: {text}" if steps else text


def _located(recipe: Recipe, folder: Path) -> Recipe:
    """The recipe with absolute folders, and without the adapters and draft that are not there."""
    found: dict[Reference, Reference] = {}
    for source in (*recipe.adapters.values(), *([recipe.draft] if recipe.draft else [])):
        with checking():
            found[source.reference] = source.reference.located(folder)
    try:
        found[recipe.reference] = recipe.reference.located(folder)
    except InputError:
        check_without_model(recipe)
        raise
    if recipe.draft and recipe.draft.reference not in found:
        recipe = recipe.model_copy(update={"draft": None})
    lost = {name for name, adapter in recipe.adapters.items() if adapter.reference not in found}
    return recipe.without_adapters(lost).with_sources(found.__getitem__)


def _with_prompts(recipe: Recipe, folder: Path) -> Recipe:
    gate, quantization = _with_prompts_file(recipe.gate, "validate", folder), recipe.quantization
    benchmark = recipe.benchmark and _with_prompts_file(recipe.benchmark, "benchmark", folder)
    if quantization and isinstance(quantization.calibration, str):
        with checking("quantization.calibration: "):
            path = _path(folder, quantization.calibration)
            samples = read_prompts(path, MAX_CALIBRATION_PROMPTS)
            if not all(isinstance(sample, str) for sample in samples):
                raise InputError(f"{path} holds token ids. Calibration prompts must be text.")
            quantization = quantization.model_copy(update={"calibration": samples})
    sections = {"gate": gate, "quantization": quantization, "benchmark": benchmark}
    return recipe.model_copy(update=sections)


def _with_prompts_file(section: Any, key: str, folder: Path) -> Any:
    """Return a section with the prompts of its `prompts_file` added to its `prompts`."""
    if name := section.prompts_file:
        section = section.model_copy(update={"prompts_file": None})
        with checking(f"{key}.prompts_file: "):
            try:
                prompts = checked_prompts((*section.prompts, *read_prompts(_path(folder, name))))
            except ValueError as error:
                raise InputError(f"together with `prompts`, {error}.") from None
            section = section.model_copy(update={"prompts": prompts})
    return section


def _path(folder: Path, written: str) -> Path:
    if "\0" in written:
        raise InputError(f"{written!r} is not a path.")
    return folder / os.path.expanduser(written)  # noqa: PTH111 - never raises
