"""Adapters that a person shipped on top of a recipe, and that every later build carries forward.

The mark is in the manifest, so the channel decides what is carried: rolling it back, or promoting
another release to it, takes a shipped adapter off with the release that held it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from enginesmith.errors import InputError, did_you_mean
from enginesmith.pipeline.plan import Plan
from enginesmith.recipe import Recipe, parse_recipe
from enginesmith.recipe.schema import Adapter, Variant
from enginesmith.registry import Manifest, Registry
from enginesmith.registry.catalog import Pointer
from enginesmith.sources.uploaded import upload
from enginesmith.store import Store
from enginesmith.toolchains import load_toolchain


@dataclass(frozen=True)
class AdapterChanges:
    """What one run adds to, and takes from, the shipped adapters."""

    add: Mapping[str, Adapter] = field(default_factory=dict)
    remove: Sequence[str] = ()
    release: Manifest | None = None
    """The release to start from. By default, the one that the run's channel holds."""


def channel_release(recipe: Recipe, registry: Registry, channel: str) -> Manifest | None:
    """Return the channel's release that is nearest to the recipe's variant and target, if any."""
    target, catalog = load_toolchain(recipe.toolchain).target, registry.catalog(recipe.name)

    def nearness(pointer: Pointer) -> tuple[object, ...]:
        return (
            not catalog.is_replaced(channel, catalog.release(pointer.release)),
            pointer.variant == recipe.variant_name,
            pointer.target == target,
            pointer.target.gpu == target.gpu,
            pointer.history[-1].at,
        )

    if not (nearest := max(catalog.channels.get(channel, []), key=nearness, default=None)):
        return None
    release = registry.manifest(recipe.name, nearest.release)
    siblings = set(recipe.variant.order if recipe.variant else ()) - {recipe.variant_name}
    # A new variant starts with the adapters of the others, unless it is of another model.
    return (
        None if release.variant in siblings and release.recipe["model"] != recipe.model else release
    )


def with_shipped_adapters(
    recipe: Recipe, store: Store, base: Manifest | None, changes: AdapterChanges
) -> tuple[Recipe, dict[str, str]]:
    """Return the recipe with the shipped adapters in it, and where each of them came from."""
    origins = _shipped_in(base, recipe, Registry(store)) if base else {}
    for name in changes.remove:
        if name not in origins:
            advice = " Take it out of the recipe." if name in recipe.adapters else ""
            raise InputError(
                f"{recipe.name} has no shipped adapter '{name}'."
                + (advice or did_you_mean(name, origins))
            )
    own = {
        name: adapter
        for name, adapter in recipe.adapters.items()
        if not (changes.release and name in changes.remove)
    }
    origins = {name: origin for name, origin in origins.items() if name not in changes.remove}
    carried = {n: Adapter.model_validate(base.recipe["adapters"][n]) for n in origins if base}
    # A copy in the store outlasts the folder or the prefix that it was shipped from.
    added = {
        name: adapter.moved(
            lambda source: source if source.scheme == "store" else upload(source, store)
        )
        for name, adapter in changes.add.items()
    }
    origins |= {name: str(adapter.reference) for name, adapter in changes.add.items()}
    return recipe.model_copy(update={"adapters": own | carried | added}), origins


def _shipped_in(release: Manifest, recipe: Recipe, registry: Registry) -> dict[str, str]:
    if release.shipped is not None:
        return release.shipped
    # Format 1 has no mark. There, an adapter that a person's run added to the recipe was shipped.
    pointers = [p for each in registry.catalog(recipe.name).channels.values() for p in each]
    if not any((m.release, m.action) == (release.id, "build") for p in pointers for m in p.history):
        return {}
    held = release.recipe.get("adapters", {})
    return {
        name: adapter["source"] for name, adapter in held.items() if name not in recipe.adapters
    }


def recipe_of(release: Manifest, store: Store) -> Recipe:
    """Return the recipe that made a release, held to its toolchain and its commits on the Hub."""
    target, data = release.target, dict(release.recipe)
    data["toolchain"] = data["toolchain"] | {"version": target.version, "gpu": target.gpu}
    data["validate"] = data["validate"] | {"runtimes": release.inputs["validate"]["runtimes"]}
    if calibration := store.lookup("calibration", release.keys["checkpoint"]):
        data["quantization"] = data["quantization"] | {"calibration": calibration.meta["prompts"]}
    commits = {source["location"]: source["revision"] for source in release.sources.values()}
    origin = f"The recipe of {release.name}@{release.id[:12]}"
    variant = Variant(name=release.variant) if release.variant else None
    recipe = parse_recipe(data, Path("/"), origin, variant)
    return recipe.with_sources(lambda s: replace(s, revision=commits.get(str(s), s.revision)))


def check_same_sources(plan: Plan, changes: AdapterChanges) -> None:
    """Refuse to ship onto a release whose model or other adapters have since been overwritten."""
    if changes.release is None:
        return
    replaced = {f"adapters/{name}" for name in changes.add}
    for name, source in plan.sources.items():
        was = None if name.startswith("merged/") else changes.release.sources.get(name)
        if was and name not in replaced and was["key"] != source.key:
            raise InputError(
                f"{source.reference} has changed since {plan.name}@{changes.release.id[:12]} was "
                "built from it. Build the recipe first, then ship onto that release."
            )
