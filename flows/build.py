"""A recipe becomes a published release."""

import logging
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from enginesmith.errors import IntegrityError
from enginesmith.fleet.placement import STEP_STAGES, has_work
from enginesmith.fleet.recipes import find_recipe, revalidation_command
from enginesmith.fleet.submit import answering_submitter
from enginesmith.fleet.token import load_hub_token
from enginesmith.flows.steps import STEPS
from enginesmith.pipeline.job import Job, Options
from enginesmith.pipeline.start import needs_work
from enginesmith.store import open_store
from enginesmith.tasks import stages
from enginesmith.tasks.dispatch import dispatch, runs_elsewhere
from enginesmith.tasks.policy import patiently
from enginesmith.tasks.reporting import forward_logs, post_artifacts

log = logging.getLogger(__name__)

# A damaged entry stops being a hit once it is found, and each pass may find another.
_MAX_PASSES = 5


@flow(name="build-engine", persist_result=False)
def build_engine(
    recipe: str | dict[str, Any],
    adapters: dict[str, str | dict[str, Any]] | None = None,
    toolchain_version: str | None = None,
    channel: str = "latest",
    rebuild: bool = False,
    revalidate: bool = False,
    store: str | None = None,
    recipes: str | None = None,
    use_pools: bool = False,
) -> dict[str, Any]:
    """Build, validate and publish a recipe, doing only what has not been done.

    Args:
        recipe: A recipe's name or path, or the whole recipe.
        adapters: Adapters to add or replace, by name, written as in a recipe.
        toolchain_version: Replaces the recipe's.
        channel: The channel to move to the release.
        rebuild: Build the engine even if it is cached.
        revalidate: Run the gate even if its verdict is cached.
        store: A folder or s3://bucket/prefix. Default: the worker's ENGINESMITH_STORE.
        recipes: The folder of named recipes. Default: the worker's ENGINESMITH_RECIPES.
        use_pools: Run each step on its work pool, instead of all in this process.
    """
    forward_logs()
    load_hub_token()
    opened = open_store(store)
    options = Options(
        reproduce=revalidation_command(
            recipe,
            adapters=adapters,
            toolchain_version=toolchain_version,
            channel=channel if channel != "latest" else None,
            store=store,
            recipes=recipes,
        ),
        channel=channel,
        rebuild=rebuild,
        revalidate=revalidate,
        scheduled="auto-scheduled" in flow_run.tags,
        use_pools=use_pools,
    )
    with opened.pins(), answering_submitter(recipe, opened) as jobs:
        found = find_recipe(recipe, recipes, opened, adapters or {}, toolchain_version)
        jobs.append(stages.plan(found, opened, options))
        return run_stages(jobs[0])


@flow(
    name="build-planned",
    flow_run_name="{job.plan.name}",
    persist_result=False,
    validate_parameters=False,
)
def build_planned(job: Job) -> dict[str, Any]:
    """The same, for a caller that has already planned and holds the store's pins."""
    forward_logs()
    return run_stages(job)


def run_stages(job: Job) -> dict[str, Any]:
    try:
        for passes_left in reversed(range(_MAX_PASSES)):
            try:
                _one_pass(job)
                break
            except IntegrityError as error:
                if not passes_left:
                    raise
                log.warning("%s Making it again.", error)
                job.forget_failures()
    finally:
        post_artifacts(job)
        job.store.trim_work_area()
    return job.result


def _one_pass(job: Job) -> None:
    if patiently(needs_work, job):
        for step, run_here in STEPS.items():
            if patiently(has_work, job, step):
                if runs_elsewhere(job, step):
                    dispatch(job, step)
                else:
                    run_here(job)
            job.note_cached(STEP_STAGES[step])
    stages.publish(job)
