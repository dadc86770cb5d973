"""What a build would run, and why."""

from typing import Any

from enginesmith.errors import GateError
from enginesmith.pipeline.candidate import Candidate
from enginesmith.pipeline.job import Job
from enginesmith.pipeline.preflight import check_tokenizer
from enginesmith.pipeline.progress import pending_stages, standing_release
from enginesmith.pipeline.stages.validate import require_pass
from enginesmith.registry import differences
from enginesmith.toolchains.estimates import estimate


def forecast(job: Job) -> dict[str, Any]:
    plan = job.plan
    pending, release, obstacles = set[str](), None, []
    try:
        pending, release = pending_stages(job), standing_release(job)
        if not pending and not release:
            require_pass(job, Candidate.of(job))
        pending |= set() if release else {"publish"}
    except GateError as error:
        obstacles = [f"A build would fail. {error}"]
        job.note("publish", "skipped")
    if "validate" in pending:
        check_tokenizer(job)
    job.note_cached(set(job.stages) - pending - set(job.states))
    stages = {stage: "run" if stage in pending else state for stage, state in job.summary.items()}
    estimates = estimate(plan.model.request, plan.model.engine)
    return {
        "name": plan.name,
        "target": plan.target.model_dump(),
        "release": release and release.id,
        "keys": plan.keys,
        "stages": stages,
        "reasons": _reasons(job, [stage for stage in stages if stage in pending]),
        "warnings": [*obstacles, *plan.warnings],
        "build_command": list(plan.model.engine.command),
        "limits": plan.model.engine.limits.model_dump(),
        "estimates": {stage: needs.model_dump() for stage, needs in estimates.items()},
    }


def _reasons(job: Job, stages: list[str]) -> dict[str, list[str]]:
    last = job.registry.last(job.plan.name)
    if last is None:
        return {stage: ["no release of this name yet"] for stage in stages}
    return {
        stage: differences(last.inputs.get(stage, {}), job.plan.inputs[stage])
        or ["a new release" if stage == "publish" else "not in the store"]
        for stage in stages
    }
