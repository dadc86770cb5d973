"""A step is the stages that run together on one worker."""

from collections.abc import Callable

from prefect import flow
from prefect.futures import wait

from enginesmith.fleet.handover import step_job
from enginesmith.fleet.placement import Step, needs_of
from enginesmith.fleet.token import load_hub_token
from enginesmith.pipeline.job import Job
from enginesmith.tasks import stages
from enginesmith.tasks.reporting import forward_logs


def prepare(job: Job) -> None:
    plan = job.plan
    beside = [stages.convert_lora.submit(job, name) for name in plan.adapters]
    beside.append(stages.keep_licenses.submit(job))
    try:
        for part in plan.parts:
            stages.download(job, part)
        if job.options.use_pools:
            beside.append(stages.share_sources.submit(job))
        for part in plan.parts:
            if not part.converted_by_toolchain:
                stages.convert(job, part)
    finally:
        wait(beside)
    for future in beside:
        future.result()


def build(job: Job) -> None:
    limit = needs_of(job.plan, "build").timeout_seconds
    for part in job.plan.parts:
        if part.converted_by_toolchain:
            stages.convert.with_options(timeout_seconds=limit)(job, part)
        stages.build.with_options(timeout_seconds=limit)(job, part)
    job.redo.discard("build")


def validate(job: Job) -> None:
    stages.validate(job)
    if job.plan.recipe.benchmark:
        stages.benchmark(job)


STEPS: dict[Step, Callable[[Job], None]] = {
    "prepare": prepare,
    "build": build,
    "validate": validate,
}


@flow(name="run-step", persist_result=False)
def run_step(step: Step, ticket: str, store: str) -> None:
    """One step of a build, on the pool that suits it. Started by build-engine, not by hand."""
    forward_logs()
    with step_job(store, ticket) as job:
        job.reaches_sources = step == "prepare"
        if job.reaches_sources:
            load_hub_token()
        STEPS[step](job)
