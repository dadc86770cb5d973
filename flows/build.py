"""The flow that turns a recipe into a published release."""

import logging
from typing import Any, cast

from prefect import flow
from prefect.runtime import flow_run
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from enginesmith.errors import EnginesmithError, IntegrityError
from enginesmith.fleet.handover import FleetRunner
from enginesmith.fleet.recipes import find_builds, name_of, revalidation_command
from enginesmith.fleet.submit import reply_to_submitter
from enginesmith.fleet.token import load_hub_token, load_signing_key
from enginesmith.flows.side_by_side import build_side_by_side
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.runner import Runner
from enginesmith.pipeline.stages.benchmark import Benchmark
from enginesmith.pipeline.stages.build import Build
from enginesmith.pipeline.stages.convert import Convert
from enginesmith.pipeline.stages.download import Download
from enginesmith.pipeline.stages.judge import Judge
from enginesmith.pipeline.stages.lora import Lora
from enginesmith.pipeline.stages.package import Package
from enginesmith.pipeline.stages.runtime import RunRuntime
from enginesmith.pipeline.start import BuildRequest
from enginesmith.pipeline.summary import BuildOutcome, Failure, RunSummary, describe_release
from enginesmith.store import Store, open_store
from enginesmith.tasks.reporting import (
    failed,
    forward_logs,
    label_run,
    post_artifacts,
    post_variants,
)
from enginesmith.tasks.retries import with_retries
from enginesmith.tasks.stages import Tasks, UnreportedTasks, plan_task

log = logging.getLogger(__name__)

# A damaged entry stops being a hit once it is found, and each pass may find another.
_MAX_PASSES = 5


def run_stages(plan: Plan, run: Tasks) -> None:
    """Run each stage as a task, on the results of the stages that it needs."""
    adapters = [run(Lora(plan, name)) for name in plan.adapters]
    sources = run(Download(plan))
    if plan.target.has_engine:
        checkpoint = run(Convert(plan), sources)
        model = run(Build(plan), checkpoint)
    else:
        model = run(Package(plan), sources)
    answers = run.each([RunRuntime(plan, name) for name in plan.runtimes], model, *adapters)
    checks = run(Judge(plan), *answers)
    if plan.recipe.benchmark:
        checks = run(Benchmark(plan), checks)
    run.publish(checks)


@flow(
    name="build-engine",
    flow_run_name=lambda: name_of(flow_run.parameters["recipe"]),
    persist_result=False,
)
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
    remove_adapters: list[str] | None = None,
    variant: str | None = None,
) -> dict[str, Any]:
    """Build, validate and publish a recipe, doing only what has not been done.

    Args:
        recipe: A recipe's name or path, the whole recipe, or a release as NAME@CHANNEL.
        adapters: Adapters to ship, by name, written as in a recipe. Later builds keep them.
        toolchain_version: Replaces the recipe's.
        channel: The channel to move to the release.
        rebuild: Build the engine even if it is cached.
        revalidate: Run the gate even if its verdict is cached.
        store: A folder or s3://bucket/prefix. Default: the worker's ENGINESMITH_STORE.
        recipes: The folder of named recipes. Default: the worker's ENGINESMITH_RECIPES.
        use_pools: Run each step on its work pool, instead of all in this process.
        remove_adapters: The names of shipped adapters to take off.
        variant: Of the recipe's variants, only this one. Default: all of them.
    """
    forward_logs()
    load_hub_token()
    load_signing_key()
    opened, run_id, name = open_store(store), str(flow_run.id), name_of(recipe)

    def options(variant: str | None) -> Options:
        again = revalidation_command(
            recipe,
            variant=variant,
            adapters=adapters,
            remove_adapters=remove_adapters,
            toolchain_version=toolchain_version,
            channel=channel if channel != "latest" else None,
            store=store,
            recipes=recipes,
        )
        return Options(
            reproduce=again,
            channel=channel,
            rebuild=rebuild,
            revalidate=revalidate,
            scheduled="auto-scheduled" in flow_run.tags,
            use_pools=use_pools,
            group=run_id,
        )

    def plan() -> Context | list[BuildRequest]:
        """Plan a recipe without variants. Variants are planned one by one, and fail one by one."""
        nonlocal name
        builds = find_builds(
            recipe,
            recipes,
            opened,
            adapters or {},
            toolchain_version,
            remove_adapters or (),
            variant,
        )
        requests = [BuildRequest(each, options(each.variant_name), how) for each, how in builds]
        label_run(name := requests[0].recipe.name)
        is_one = len(requests) == 1 and not requests[0].recipe.variant
        return requests[0].plan(opened) if is_one else requests

    with opened.pins():
        started_at = opened.now()
        try:
            planned, state = plan_task(plan)
            if isinstance(planned, Context):
                runs = [_build(Tasks(FleetRunner(planned, run_id), state))]
            else:  # in one process they would compete for its GPUs
                at_once = len(planned) if use_pools else 1
                runs = build_side_by_side(planned, build_planned, store, at_once)
        except EnginesmithError as error:
            failure = Failure.of(error)
            refused = RunSummary(id=run_id, name=name, started_at=started_at, failure=failure)
            runs = [refused.save_refusal(opened)]
        reply_to_submitter(run_id, BuildOutcome.of(runs), opened)
        return _finish_variants(runs) if runs[0].variant else _finish(runs[0], opened)


@flow(
    name="build-planned",
    flow_run_name="{runner.context.label}",
    persist_result=False,
    validate_parameters=False,
)
def build_planned(runner: Runner) -> dict[str, Any]:
    """Build a plan for a caller that has already made it, and that holds the store's pins."""
    forward_logs()
    return _finish(_build(Tasks(runner)), runner.context.store, runner.context.options.candidate)


def build_unreported(runner: Runner) -> RunSummary:
    """Build like `build_planned`, where there is no Prefect server to report to."""
    forward_logs()
    return _run_passes(UnreportedTasks(runner))


def _build(tasks: Tasks) -> RunSummary:
    runner = tasks.runner
    label_run(runner.plan.name, runner.plan.target, runner.context.label)
    return _run_passes(tasks)


def _run_passes(tasks: Tasks) -> RunSummary:
    runner = tasks.runner
    passes = Retrying(
        retry=retry_if_exception_type(IntegrityError),
        stop=stop_after_attempt(_MAX_PASSES),
        before_sleep=lambda _: log.warning("Something stored is damaged. Making it again."),
        reraise=True,
    )
    with runner.keeping_failure():
        for attempt in passes:
            with attempt:
                if runner.progress is None or attempt.retry_state.attempt_number > 1:
                    with_retries(runner.start)
                run_stages(runner.plan, tasks)
    runner.save()
    runner.context.store.trim_work_area()
    return runner.summary


def _finish(summary: RunSummary, store: Store, candidate: str | None = None) -> dict[str, Any]:
    post_artifacts(summary, store, candidate)
    if summary.failure:
        # Prefect raises the error of a failed state in the flow's caller.
        return cast(dict[str, Any], failed(summary.failure))
    log.info("Release: %s", describe_release(summary.document))
    return summary.document


def _finish_variants(runs: list[RunSummary]) -> dict[str, Any]:
    post_variants(runs)
    outcome = BuildOutcome.of(runs)
    return cast(dict[str, Any], failed(outcome.failure) if outcome.failure else outcome.result)
