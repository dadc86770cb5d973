"""Adapters that a person shipped on top of a recipe, and that every later build carries forward.

The mark is in the manifest, so the channel decides what is carried: rolling it back, or promoting
another release to it, takes a shipped adapter off with the release that held it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from enginesmith.errors import InputError, did_you_mean
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.stages.build import engine_key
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

    # A new variant starts with the adapters of the others, unless it is of another model.
    for pointer in sorted(catalog.channels.get(channel, []), key=nearness, reverse=True):
        release = registry.manifest(recipe.name, pointer.release)
        if release.variant == recipe.variant_name or release.recipe.get("model") == recipe.model:
            return release
    return None


def with_shipped_adapters(
    recipe: Recipe, store: Store, base: Manifest | None, changes: AdapterChanges
) -> tuple[Recipe, dict[str, str]]:
    """Return the recipe with the shipped adapters in it, and where each of them came from."""
    origins = _shipped_in(base, Registry(store)) if base else {}
    if base and not changes.release:  # a recipe file settles what format 1 left open
        origins = {
            name: origin or base.recipe["adapters"][name]["source"]
            for name, origin in origins.items()
            if origin or name not in recipe.adapters
        }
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


def _shipped_in(release: Manifest, registry: Registry) -> dict[str, str]:
    """An empty origin marks an adapter that counts as shipped only if the recipe lacks it."""
    if release.shipped is not None:
        return release.shipped
    # Format 1 has no mark. There, any adapter that a person's run published may have been shipped.
    pointers = [p for each in registry.catalog(release.name).channels.values() for p in each]
    by_hand = any(
        (m.release, m.action) == (release.id, "build") for p in pointers for m in p.history
    )
    return dict.fromkeys(release.recipe.get("adapters", {}) if by_hand else (), "")


def shipped_sources(release: Manifest | None) -> dict[str, str]:
    """Return the location in the store of each adapter that is marked as shipped in a release."""
    marks = (release.shipped or {}) if release else {}
    return {n: release.recipe["adapters"][n]["source"] for n, o in marks.items() if release and o}


def check_nothing_is_dropped(plan: Plan, current: Manifest | None, channel: str) -> None:
    """Refuse to replace a release with other shipped adapters than the plan started from."""
    if current and shipped_sources(current) not in (plan.carried, plan.shipped_sources):
        raise InputError(
            f"{plan.name}@{channel} now has other shipped adapters than the release that this run "
            f"started from, and they would be lost. Run it again, onto {plan.name}@{channel}."
        )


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


def check_same_release(plan: Plan, changes: AdapterChanges, store: Store) -> None:
    """Refuse to ship onto a release if anything but the adapters would then be different."""
    if (release := changes.release) is None:
        return
    replaced = {f"adapters/{name}" for name in changes.add}
    problems = [
        f"{source.reference} has changed"
        for name, source in plan.sources.items()
        if name not in replaced and not name.startswith("merged/") and name in release.sources
        if release.sources[name]["key"] != source.key
    ]
    is_same_engine = release.keys["engine"] == engine_key(plan.model) and "engine" in release.parts
    stored = store.lookup("engine", release.keys["engine"]) if is_same_engine else None
    if stored and stored.files != release.parts["engine"].files:
        problems.append("The engine has been built again")
    if release.shipped is None and release.inputs.get("convert", {}).get("calibration"):
        problems.append("The calibration prompts have not been kept")
    if problems:
        raise InputError(
            f"{problems[0]} since {plan.name}@{release.id[:12]} was built. Build the recipe first, "
            "then ship onto that release."
        )
