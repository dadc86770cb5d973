"""From a recipe and a run's options to the context of its stages."""

from enginesmith.errors import IntegrityError
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.planning import make_plan
from enginesmith.pipeline.shipping import (
    AdapterChanges,
    channel_release,
    check_same_sources,
    with_shipped_adapters,
)
from enginesmith.recipe import Recipe
from enginesmith.registry import Registry, check_channel
from enginesmith.store import Store


def plan_run(
    recipe: Recipe,
    store: Store,
    options: Options,
    changes: AdapterChanges | None = None,
    *,
    download: bool = True,
) -> Context:
    """Check a recipe and the run's options, add the shipped adapters, and make the plan."""
    started_at, registry, changes = store.now(), Registry(store), changes or AdapterChanges()
    check_channel(options.channel)
    registry.check_toolchain(recipe.name, recipe.toolchain.name)
    notes = []
    try:
        previous = channel_release(recipe, registry, options.channel)
    except IntegrityError as error:
        if options.scheduled:  # it cannot tell what it would drop
            raise
        previous = None
        notes.append(f"Any adapter that was shipped must be shipped again. {error}")
    full, shipped = with_shipped_adapters(recipe, store, changes.release or previous, changes)
    notes += [
        f"The adapter '{name}' was shipped from {origin}, and stays until "
        f"`enginesmith ship {recipe.name}@{options.channel} --remove {name}`."
        for name, origin in shipped.items()
    ]
    plan = make_plan(full, store, download=download)
    plan = plan.model_copy(update={"shipped": shipped, "warnings": (*plan.warnings, *notes)})
    check_same_sources(plan, changes)
    return Context(plan, store, options, started_at, previous.id if previous else None)
