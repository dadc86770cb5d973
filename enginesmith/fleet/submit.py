"""Both ends of `build --remote`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from prefect import get_client
from prefect.client.schemas.filters import LogFilter, LogFilterFlowRunId
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from enginesmith.errors import InputError
from enginesmith.fleet.connection import check_connection
from enginesmith.fleet.failure import Failure
from enginesmith.fleet.recipes import upload_recipe
from enginesmith.fleet.runs import unexplained_end, wait_for
from enginesmith.pipeline.job import Ending, Job, Options
from enginesmith.pipeline.planning import make_plan
from enginesmith.recipe import Recipe
from enginesmith.registry import check_channel
from enginesmith.sources.locations import STORE_PREFIX
from enginesmith.store import Made, Record, Store

log = logging.getLogger(__name__)

_DEPLOYMENT = "build-engine/default"


def submit(recipe: Recipe, store: Store, options: Options) -> Ending:
    check_channel(options.channel)
    check_connection()
    try:
        with get_client(sync_client=True) as client:
            client.read_deployment_by_name(_DEPLOYMENT)
    except ObjectNotFound:
        raise InputError(f"The server has no {_DEPLOYMENT}. Run `enginesmith deploy`.") from None
    _check_before_upload(recipe, store)
    parameters = options.model_dump(include={"channel", "rebuild", "revalidate"})
    parameters |= {"recipe": upload_recipe(recipe, store), "store": store.location}
    run = cast(FlowRun, run_deployment(_DEPLOYMENT, parameters=parameters, timeout=0))
    log.info("Submitted as the run '%s'", run.name)
    run = wait_for(run, on_poll=_log_follower(run))
    answer = store.lookup("outcome", str(run.id))
    if answer is None:
        raise unexplained_end(run)
    failure = answer.meta["failure"] and Failure(**answer.meta["failure"]).error()
    if answer.meta["result"] is None:
        raise failure
    report = answer.meta["report"] and Record.model_validate(answer.meta["report"])
    return Ending(answer.meta["result"], report, failure)


def _check_before_upload(recipe: Recipe, store: Store) -> None:
    """Only with every source at hand: the fleet may reach some that this machine cannot."""
    parts = [recipe, *recipe.adapters.values(), *filter(None, [recipe.draft])]
    if all(part.reference.scheme == "folder" for part in parts):
        make_plan(recipe, store)


@contextmanager
def answering_submitter(recipe: object, store: Store) -> Iterator[list[Job]]:
    """In the flow: leaves the outcome for `submit`, with that of the job put into the list."""
    jobs: list[Job] = []

    def answer(failure: Failure | None) -> None:
        if isinstance(recipe, str) and recipe.startswith(STORE_PREFIX):
            report = jobs[0].report if jobs else None
            meta = {
                "result": jobs[0].result if jobs else None,
                "report": report and report.model_dump(mode="json"),
                "failure": failure and failure.model_dump(),
            }
            store.put("outcome", str(flow_run.id), None, Made(meta=meta), replace=True)

    try:
        yield jobs
    except Exception as error:
        answer(Failure.of(error))
        raise
    answer(None)


def _log_follower(run: FlowRun) -> Callable[[], None]:
    seen = 0

    def show_new_lines() -> None:
        nonlocal seen
        with get_client(sync_client=True) as client:
            only_this = LogFilter(flow_run_id=LogFilterFlowRunId(any_=[run.id]))
            for line in client.read_logs(only_this, offset=seen):
                seen += 1
                if "Traceback" not in line.message:
                    log.info("%s", line.message)

    return show_new_lines
