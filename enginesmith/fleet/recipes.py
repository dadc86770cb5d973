"""The recipes that a deployment can be asked for."""

import contextlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from enginesmith.errors import InputError, did_you_mean
from enginesmith.hashing import key_of
from enginesmith.pipeline.shipping import AdapterChanges, recipe_of
from enginesmith.recipe import Recipe, load_recipe, parse_recipe
from enginesmith.recipe.loading import read_recipe_file
from enginesmith.recipe.parsing import parse_yaml
from enginesmith.recipe.starter import name_for
from enginesmith.registry import Registry
from enginesmith.registry.selection import select_one
from enginesmith.settings import load_settings
from enginesmith.sources.locations import STORE_PREFIX, Reference
from enginesmith.sources.uploaded import upload
from enginesmith.store import Made, Store


def _folder(recipes: str | None) -> Path:
    return _on_worker(Path(recipes or load_settings().recipes).expanduser())


def _on_worker(path: Path) -> Path:
    """A process worker starts each run in a new folder; PWD still says where it was started."""
    started_in = Path(os.environ.get("PWD", "")) / path
    exists = os.path.exists  # never raises
    return (started_in if exists(started_in) and not exists(path) else path).absolute()


def recipe_files(recipes: str | None) -> list[Path]:
    """Hidden entries are left out, as are the dated copies in a Kubernetes ConfigMap."""
    folder = _folder(recipes)
    if not folder.is_dir():
        raise InputError(
            f"The recipe folder {folder} does not exist on this worker. Set ENGINESMITH_RECIPES."
        )
    found = (path for path in folder.iterdir() if path.suffix in (".yaml", ".yml"))
    return sorted(path for path in found if not path.name.startswith("."))


def name_of(given: str | dict[str, Any]) -> str:
    """Return the best name for a run's `recipe` parameter before the recipe has been read."""
    if isinstance(given, dict):
        return name_for(str(given.get("name", "recipe")))
    whole = "\n" in given or given.startswith(("{", STORE_PREFIX))
    return (
        "recipe"
        if whole
        else name_for(given.partition("@")[0].removesuffix(".yaml").removesuffix(".yml"))
    )


def find_recipe(
    given: str | dict[str, Any],
    recipes: str | None,
    store: Store,
    adapters: Mapping[str, Any],
    toolchain_version: str | None,
    remove_adapters: Sequence[str] = (),
) -> tuple[Recipe, AdapterChanges]:
    """Read the parameters of `build-engine`: its recipe, and the adapters to ship or remove."""
    folder, release = _folder(recipes), None
    if isinstance(given, dict):
        recipe = parse_recipe(given, folder)
    elif given.startswith(STORE_PREFIX):
        recipe = parse_recipe(_uploaded(given, store), folder)
    elif "\n" in given or given.startswith("{"):
        recipe = parse_recipe(parse_yaml(given, "The recipe"), folder)
    elif path := _recipe_path(given, recipes):
        recipe, folder = load_recipe(path), path.parent
    else:
        catalog, chosen = select_one(Registry(store), given, None, None)
        catalog.check_not_revoked(chosen)
        release = Registry(store).manifest(catalog.name, chosen.id)
        recipe = recipe_of(release, store)
    origin = "The recipe with this run's parameters"
    data = recipe.model_dump(mode="json", exclude_unset=True)
    if toolchain_version:
        data["toolchain"] = data.get("toolchain", {}) | {"version": toolchain_version}
        recipe = parse_recipe(data, folder, origin)
    added = adapters and parse_recipe(data | {"adapters": dict(adapters)}, folder, origin).adapters
    return recipe, AdapterChanges(added, remove_adapters, release)


def _recipe_path(given: str, recipes: str | None) -> Path | None:
    """Return None for NAME@CHANNEL or NAME@RELEASE, unless a file has that very name."""
    folder = _folder(recipes)
    for path in (
        _on_worker(Path(given)),
        folder.parent / given,
        *(folder / f"{given}{end}" for end in ("", ".yaml", ".yml")),
    ):
        if os.path.isfile(path):  # noqa: PTH113 - never raises
            return path.absolute()
    if "@" in given and "/" not in given:
        return None
    by_name: dict[str, list[Path]] = {}
    for path in recipe_files(recipes) if folder.is_dir() else []:
        with contextlib.suppress(InputError, KeyError, TypeError):
            by_name.setdefault(str(read_recipe_file(path)["name"]), []).append(path)
    match by_name.get(given, []):
        case [only]:
            return only
        case []:
            raise InputError(
                f"'{given}' is neither a file on this worker nor a recipe in {folder}."
                f"{did_you_mean(given, by_name)} To send a local one: enginesmith build --remote."
            )
        case several:
            files = ", ".join(path.name for path in several)
            raise InputError(f"Several recipes are named '{given}'. Give one of {files}.")


def within_reach(store: Store, source: Reference) -> Reference:
    """Return a reference that workers can follow, uploading the source if it is a local folder."""
    return upload(source, store) if source.scheme == "folder" else source


def upload_recipe(recipe: Recipe, store: Store) -> str:
    """Store it with the folders that it names, and return what to pass as `recipe`."""
    data = recipe.with_sources(partial(within_reach, store)).model_dump(
        mode="json", exclude_unset=True
    )
    key = key_of(data)
    store.put("upload", key, None, Made(meta=data), replace=True)
    return STORE_PREFIX + key


def _uploaded(name: str, store: Store) -> dict[str, Any]:
    if record := store.lookup("upload", name.removeprefix(STORE_PREFIX)):
        return record.meta
    raise InputError(
        f"This worker does not find the recipe in {store.location}. Submit it again with a "
        "--store that the workers can reach."
    )


def revalidation_command(recipe: object, **parameters: object) -> str:
    """Repeats a run of a deployment. Parameters that are None or empty are left out."""
    name = recipe if isinstance(recipe, str) and "\n" not in recipe else "RECIPE"
    words = ["prefect", "deployment", "run", "build-engine/default", "-p", f"recipe={name}"]
    for key, value in (parameters | {"revalidate": True}).items():
        words += ["-p", f"{key}={json.dumps(value)}"] if value else []
    return shlex.join([*words, "--watch"])
