"""From a recipe and a run's options to the context of its stages."""

import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from enginesmith.errors import IntegrityError
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.planning import make_plan
from enginesmith.pipeline.shipping import (
    AdapterChanges,
    channel_release,
    check_nothing_is_dropped,
    check_same_release,
    shipped_sources,
    with_shipped_adapters,
)
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.recipe import Recipe
from enginesmith.registry import Registry, check_channel
from enginesmith.registry.signing.signer import configured_key
from enginesmith.store import Store


@dataclass(frozen=True)
class BuildRequest:
    """One of several runs that a command asks for: a variant, or a recipe of the nightly."""

    recipe: Recipe
    options: Options
    changes: AdapterChanges = field(default_factory=AdapterChanges)

    def plan(self, store: Store) -> Context:
        """Return the context of its stages."""
        return plan_run(self.recipe, store, self.options, self.changes)

    def failed(self, error: Exception, store: Store | None) -> RunSummary:
        """Return the summary of its run, for an error that came before any stage."""
        summary = RunSummary(
            id=uuid.uuid4().hex[:12],
            name=self.recipe.name,
            variant=self.recipe.variant,
            started_at=datetime.now(UTC),
            channel=self.options.channel,
            failure=Failure.of(error),
        )
        return summary.save_refusal(store) if store and not self.options.candidate else summary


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
    configured_key()  # a key that cannot sign is refused now, not after hours of building
    registry.check_toolchain(recipe.name, recipe.toolchain.name)
    notes = []
    try:
        previous = channel_release(recipe, registry, options.channel)
    except IntegrityError as error:
        if options.scheduled:  # it cannot tell what it would drop
            raise
        previous = None
        notes.append(f"Any adapter that was shipped must be shipped again. {error}")
    base = changes.release or previous
    full, shipped = with_shipped_adapters(recipe, store, base, changes)
    variant = f" --variant {recipe.variant.name}" if recipe.variant else ""
    notes += [
        f"The adapter '{name}' was shipped from {origin}, and stays until "
        f"`enginesmith ship {recipe.name}@{options.channel}{variant} --remove {name}`."
        for name, origin in shipped.items()
        if origin
    ]
    plan = make_plan(full, store, download=download)
    plan = plan.model_copy(
        update={
            "shipped": shipped,
            "carried": shipped_sources(base),
            "warnings": (*plan.warnings, *notes),
        }
    )
    check_same_release(plan, changes, store)
    check_nothing_is_dropped(plan, previous, options.channel)
    replaces = previous.id if previous and previous.variant == recipe.variant_name else None
    return Context(plan, store, options, started_at, replaces)
