"""Runs a step on another worker and waits for it."""

import logging
from typing import cast

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound

from enginesmith.errors import InputError
from enginesmith.fleet import handover
from enginesmith.fleet.placement import (
    CPU_POOL,
    STEP_STAGES,
    Step,
    has_work,
    job_variables,
    needs_of,
    pool_for,
)
from enginesmith.fleet.runs import unexplained_end, wait_for
from enginesmith.hashing import key_of
from enginesmith.pipeline.job import Job
from enginesmith.tasks.policy import retried

log = logging.getLogger(__name__)


def runs_elsewhere(job: Job, step: Step) -> bool:
    """A process pool cannot size a run, and a run that waits on its own worker can deadlock."""
    if not job.options.use_pools:
        return False
    if pool_for(job.plan, step) != CPU_POOL:
        return True
    with get_client(sync_client=True) as client:
        return bool(client.read_work_pool(CPU_POOL).type != "process")


def _dispatch(job: Job, step: Step) -> None:
    subject = job.plan.keys["engine" if step == "build" else "release"]
    # Runs of the same work wait here, not on a GPU.
    with job.store.lease("dispatch", key_of([step, subject])):
        if not has_work(job, step):
            return
        ticket = handover.hand_out(job)
        with job.stage(STEP_STAGES[step][0]):
            run = wait_for(_submit(job, step, ticket), needs_of(job.plan, step).timeout_seconds)
        if handover.take_back(job, ticket):
            return
    job.note(STEP_STAGES[step][0], "failed")
    raise unexplained_end(run)


def _submit(job: Job, step: Step, ticket: str) -> FlowRun:
    pool = pool_for(job.plan, step)
    log.info("%s: submitted to the pool %s", step, pool)
    try:
        run = run_deployment(
            f"run-step/{pool}",
            parameters={"step": step, "ticket": ticket, "store": job.store.location},
            job_variables=job_variables(job.plan, step),
            flow_run_name=f"{step} {job.plan.name}",
            timeout=0,
        )
    except ObjectNotFound:
        raise InputError(
            f"Nothing is deployed on the pool '{pool}', which builds for {job.plan.target.gpu}. "
            f"Run `enginesmith deploy --gpu-pool {pool}`, or map the GPU in ENGINESMITH_POOLS."
        ) from None
    return cast(FlowRun, run)


dispatch = retried(_dispatch, "{step} on its pool").with_options(name="dispatch")
