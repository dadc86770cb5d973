"""What is left to do, from the store's records alone."""

from collections.abc import Collection
from dataclasses import dataclass, field

from enginesmith.errors import GateError
from enginesmith.pipeline.chain import inputs_of, release_key, stages_of
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.stage import Records, Stage
from enginesmith.pipeline.stages.judge import passed
from enginesmith.registry import Manifest, differences
from enginesmith.store import Record


@dataclass(frozen=True)
class Progress:
    """How far the store has got with a plan."""

    records: Records = field(default_factory=dict)
    pending: tuple[Stage, ...] = ()
    """The stages that have work to do before publishing can be tried."""
    release: Manifest | None = None
    """The release that was already made from these inputs, which leaves nothing to do."""


def read_progress(context: Context, finished: Collection[str] = ()) -> Progress:
    """Look up every stage's outputs. A forced stage's count once its label is in `finished`."""
    stages = stages_of(context.plan)
    release = standing_release(context)
    is_forced = any(stage.is_forced(context.options) for stage in stages)
    if release and not is_forced and not context.options.candidate:  # `tune` needs the records
        return Progress(release=release)
    records: dict[str, Record] = {}
    for stage in stages:
        if stage.label in finished or not stage.is_forced(context.options):
            for role, output in stage.outputs(records).items():
                if record := context.store.lookup(output.kind, output.key):
                    records[role] = record
    return Progress(records, tuple(s for s in stages if s.has_work(context, records)))


def standing_release(context: Context) -> Manifest | None:
    """Return the release already made from these inputs, unless it has since failed the gate."""
    name, key = context.plan.name, release_key(context.plan)
    catalog = context.registry.catalog(name)
    release = catalog.with_key(key)
    if release and release.revoked:
        if context.options.rebuild:
            return None
        raise GateError(
            f"{name}@{release.id[:12]} was built from these same inputs and then revoked: "
            f"{release.revoked.reason}. Change the recipe, or build it anew with --rebuild."
        )
    manifest = context.registry.find(name, key) if release else None
    if manifest is None or catalog.failure(manifest.id):
        return None
    validation = context.store.lookup("validation", manifest.keys["validation"])
    return None if validation and not passed(validation) else manifest


def reasons_to_run(context: Context) -> dict[str, list[str]]:
    """Return, by stage name, why it would run: what differs from the name's last release."""
    inputs, options = inputs_of(context.plan), context.options
    last = context.registry.last(context.plan.name, context.plan.recipe.variant_name)
    reasons = {
        name: differences(last.inputs.get(name, {}), inputs[name])
        or ["a new release" if name == "publish" else "not in the store"]
        if last
        else ["no release of this name yet"]
        for name in inputs
    }
    asked = ["asked for with --rebuild" if options.rebuild else "asked for with --revalidate"]
    return reasons | {s.name: asked for s in stages_of(context.plan) if s.is_forced(options)}
