"""The recipes that a deployment can be asked for."""

import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from enginesmith.errors import InputError, did_you_mean
from enginesmith.hashing import key_of
from enginesmith.pipeline.shipping import AdapterChanges, recipe_of
from enginesmith.recipe import Recipe, parse_recipe, parse_variants
from enginesmith.recipe.loading import read_recipe_file
from enginesmith.recipe.parsing import parse_yaml
from enginesmith.recipe.starter import name_for
from enginesmith.registry import Manifest, Registry
from enginesmith.registry.selection import select_variants
from enginesmith.settings import load_settings
from enginesmith.sources.locations import STORE_PREFIX, Reference
from enginesmith.sources.uploaded import upload
from enginesmith.store import StageOutput, Store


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


def _releases(given: str, store: Store, variant: str | None) -> Iterator[Manifest]:
    """The releases of NAME@CHANNEL or NAME@RELEASE, or of several of these between commas."""
    registry = Registry(store)
    for reference in given.split(","):
        catalog, chosen = select_variants(registry, reference, None, None, None, variant)
        for release in chosen:
            catalog.check_not_revoked(release)
            yield registry.manifest(catalog.name, release.id)


def read_given(
    given: str | dict[str, Any], recipes: str | None, store: Store
) -> tuple[Any, Path, str] | None:
    """Return a `recipe` parameter's data, folder and name in errors. None if it names releases."""
    folder, origin = _folder(recipes), "The recipe"
    if isinstance(given, dict):
        return given, folder, origin
    if given.startswith(STORE_PREFIX):
        return _uploaded(given, store), folder, origin
    if "\n" in given or given.startswith("{"):
        return parse_yaml(given, origin), folder, origin
    path = _recipe_path(given, recipes)
    return (read_recipe_file(path), path.parent, str(path)) if path else None


def find_builds(
    given: str | dict[str, Any],
    recipes: str | None,
    store: Store,
    adapters: Mapping[str, Any],
    toolchain_version: str | None,
    remove_adapters: Sequence[str] = (),
    variant: str | None = None,
) -> list[tuple[Recipe, AdapterChanges]]:
    """Read the parameters of `build-engine`: each variant, and the adapters to ship or remove."""
    bases: list[tuple[Recipe, Manifest | None]]
    if found := read_given(given, recipes, store):
        folder, bases = found[1], [(each, None) for each in parse_variants(*found, only=variant)]
    else:
        releases = _releases(str(given), store, variant)
        folder, bases = _folder(recipes), [(recipe_of(each, store), each) for each in releases]
    builds, origin = [], "The recipe with this run's parameters"
    for recipe, release in bases:
        data = recipe.written()
        if toolchain_version:
            data["toolchain"] = data.get("toolchain", {}) | {"version": toolchain_version}
        changed = (
            parse_recipe(data, folder, origin, recipe.variant) if toolchain_version else recipe
        )
        added = (
            adapters and parse_recipe(data | {"adapters": dict(adapters)}, folder, origin).adapters
        )
        builds.append((changed, AdapterChanges(added, remove_adapters, release)))
    return builds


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


def upload_recipes(recipes: Sequence[Recipe], store: Store) -> str:
    """Store a file's recipes with the folders that they name. Return what to pass as `recipe`."""
    move = cache(partial(within_reach, store))
    written = {recipe.variant_name: recipe.with_sources(move).written() for recipe in recipes}
    if variant := recipes[0].variant:
        # Those that were not asked for keep their place in the order, and are never read.
        variants = {name: written.get(name, {}) for name in variant.order}
        for keys in variants.values():
            keys.pop("name", None)
        data = {"name": recipes[0].name, "variants": variants}
    else:
        data = written[None]
    key = key_of([data, variant.order] if variant else data)
    store.put("upload", key, None, StageOutput(meta=data), replace=True)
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
