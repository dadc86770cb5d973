"""Both ends of `build --remote`."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from prefect import get_client
from prefect.client.schemas.filters import LogFilter, LogFilterFlowRunId
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound

from enginesmith.errors import InputError
from enginesmith.fleet.connection import check_connection
from enginesmith.fleet.recipes import upload_recipe, within_reach
from enginesmith.fleet.runs import RunWatcher
from enginesmith.pipeline.context import Options
from enginesmith.pipeline.planning import make_plan
from enginesmith.pipeline.shipping import AdapterChanges
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.recipe import Recipe
from enginesmith.registry import check_channel
from enginesmith.store import Made, Record, Store
from enginesmith.values import Value

log = logging.getLogger(__name__)

_DEPLOYMENT = "build-engine/default"


class _Reply(Value):
    """What the flow leaves in the store. Commands and workers of any version share this format."""

    result: dict[str, Any] | None
    report: Record | None
    failure: Failure | None


def submit(
    recipe: Recipe | None, store: Store, options: Options, changes: AdapterChanges
) -> tuple[dict[str, Any], Record | None, Failure | None]:
    """Build a recipe, or else `changes.release`, on the fleet.

    Return the run's JSON document, the gate's report and any failure.
    """
    check_channel(options.channel)
    check_connection()
    try:
        with get_client(sync_client=True) as client:
            client.read_deployment_by_name(_DEPLOYMENT)
    except ObjectNotFound:
        raise InputError(f"The server has no {_DEPLOYMENT}. Run `enginesmith deploy`.") from None
    parameters = options.model_dump(include={"channel", "rebuild", "revalidate"})
    parameters["store"] = store.location
    if recipe:
        _check_before_upload(recipe, store)
        parameters["recipe"] = upload_recipe(recipe, store)
    elif release := changes.release:
        added = {name: a.moved(partial(within_reach, store)) for name, a in changes.add.items()}
        parameters["recipe"] = f"{release.name}@{release.id}"
        parameters["adapters"] = {name: adapter.model_dump() for name, adapter in added.items()}
        parameters["remove_adapters"] = list(changes.remove)
    run = cast(FlowRun, run_deployment(_DEPLOYMENT, parameters=parameters, timeout=0))
    log.info("Submitted as the run '%s'", run.name)
    show_new_lines = _log_follower(run)
    with RunWatcher(run) as watcher:
        while not watcher.ended:
            watcher.poll(show_new_lines)
    if (record := store.lookup("outcome", str(run.id))) is None:
        raise watcher.unexplained_end()
    reply = _Reply.model_validate(record.meta)
    if reply.result is None:
        assert reply.failure is not None
        raise reply.failure.error()
    return reply.result, reply.report, reply.failure


def _check_before_upload(recipe: Recipe, store: Store) -> None:
    """Only with every source at hand: the fleet may reach some that this machine cannot."""
    parts = [recipe, *recipe.adapters.values(), *filter(None, [recipe.draft])]
    if all(part.reference.scheme == "folder" for part in parts):
        make_plan(recipe, store)


def reply_to_submitter(summary: RunSummary, store: Store) -> None:
    """Leave a run's outcome where `submit` looks for it."""
    result = summary.document if summary.results else None
    reply = _Reply(result=result, report=summary.report, failure=summary.failure)
    store.put("outcome", summary.id, None, Made(meta=reply.model_dump(mode="json")), replace=True)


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
