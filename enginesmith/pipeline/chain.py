"""The stages of a plan, and the keys that follow from them."""

from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.stage import Inputs, Stage, stage_key
from enginesmith.pipeline.stages.benchmark import Benchmark
from enginesmith.pipeline.stages.build import Build, engine_key
from enginesmith.pipeline.stages.convert import Convert, checkpoint_key
from enginesmith.pipeline.stages.download import Download
from enginesmith.pipeline.stages.judge import Judge
from enginesmith.pipeline.stages.lora import Lora
from enginesmith.pipeline.stages.package import Package
from enginesmith.pipeline.stages.runtime import RunRuntime


def stages_of(plan: Plan) -> list[Stage]:
    """Return the stages that come before publishing, in the order that the flow calls them."""
    return [
        *(Lora(plan, name) for name in plan.adapters),
        Download(plan),
        *([Convert(plan), Build(plan)] if plan.target.has_engine else [Package(plan)]),
        *(RunRuntime(plan, name) for name in plan.runtimes),
        Judge(plan),
        *([Benchmark(plan)] if plan.recipe.benchmark else []),
    ]


def inputs_of(plan: Plan) -> dict[str, Inputs]:
    """Return what each stage's keys are made from, by the stage's name."""
    inputs: dict[str, Inputs] = {}
    for stage in stages_of(plan):
        inputs.setdefault(stage.name, {}).update(stage.inputs)
    return inputs | {"publish": _publish_inputs(plan)}


def release_key(plan: Plan) -> str:
    """Return the cache key of a plan's release. It is not the release's id."""
    deciding = {stage.name: stage.inputs for stage in stages_of(plan) if stage.decides_release}
    return stage_key(deciding | {"publish": _publish_inputs(plan)})


def keys_of(plan: Plan) -> dict[str, str]:
    """Return the cache keys that `plan`, `build` and manifests show."""
    return {
        "source": plan.model.source.key,
        "checkpoint": checkpoint_key(plan.model),
        "engine": engine_key(plan.model),
        "release": release_key(plan),
    }


def _publish_inputs(plan: Plan) -> Inputs:
    shipped = {"shipped": sorted(plan.shipped)} if plan.shipped else {}
    variant = {"variant": plan.recipe.variant_name} if plan.recipe.variant else {}
    return {"name": plan.name, "licenses": plan.licenses, **shipped, **variant}
