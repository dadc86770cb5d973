"""Both ends of `build --remote`."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import (
    FlowRunFilter,
    FlowRunFilterParentFlowRunId,
    LogFilter,
    LogFilterFlowRunId,
)
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound

from enginesmith.errors import EnginesmithError, InputError
from enginesmith.fleet.connection import check_connection
from enginesmith.fleet.recipes import upload_recipes, within_reach
from enginesmith.fleet.runs import RunWatcher
from enginesmith.pipeline.context import Options
from enginesmith.pipeline.planning import make_plan
from enginesmith.pipeline.shipping import AdapterChanges
from enginesmith.pipeline.summary import BuildOutcome
from enginesmith.recipe import Recipe
from enginesmith.registry import check_channel
from enginesmith.store import StageOutput, Store
from enginesmith.values import Value

log = logging.getLogger(__name__)

_DEPLOYMENT = "build-engine/default"


def submit_recipes(recipes: Sequence[Recipe], store: Store, options: Options) -> BuildOutcome:
    """Build a recipe, or its variants, on the fleet."""
    _check_deployed(options)
    return _submit(recipe_parameters(recipes, store), store, options)


def recipe_parameters(recipes: Sequence[Recipe], store: Store) -> dict[str, Any]:
    """Upload a file's recipes, and return the parameters that name them to a deployment."""
    if len(recipes) > 1:  # one that cannot be planned must not stop the others
        return {"recipe": upload_recipes(recipes, store)}
    _check_before_upload(recipes[0], store)
    only = {"variant": recipes[0].variant_name} if recipes[0].variant else {}
    return {"recipe": upload_recipes(recipes, store), **only}


def submit_adapters(
    releases: str, changes: AdapterChanges, store: Store, options: Options
) -> BuildOutcome:
    """Ship adapters onto releases, or take them off, on the fleet."""
    _check_deployed(options)
    added = {name: a.moved(partial(within_reach, store)) for name, a in changes.add.items()}
    parameters = {
        "recipe": releases,
        "adapters": {name: adapter.model_dump() for name, adapter in added.items()},
        "remove_adapters": list(changes.remove),
    }
    return _submit(parameters, store, options)


def _check_deployed(options: Options) -> None:
    check_channel(options.channel)
    check_deployed(_DEPLOYMENT)


def check_deployed(deployment: str) -> None:
    """Refuse to go on unless the Prefect server answers, and has this deployment."""
    check_connection()
    try:
        with get_client(sync_client=True) as client:
            client.read_deployment_by_name(deployment)
    except ObjectNotFound:
        raise InputError(f"The server has no {deployment}. Run `enginesmith deploy`.") from None


def _submit(parameters: dict[str, Any], store: Store, options: Options) -> BuildOutcome:
    parameters = parameters | options.model_dump(include={"channel", "rebuild", "revalidate"})
    return BuildOutcome.model_validate(run_and_follow(_DEPLOYMENT, parameters, store))


def run_and_follow(deployment: str, parameters: dict[str, Any], store: Store) -> dict[str, Any]:
    """Start a run, show its log until it ends, and return the reply that it left in the store."""
    parameters = parameters | {"store": store.location}
    run = cast(FlowRun, run_deployment(deployment, parameters=parameters, timeout=0))
    log.info("Submitted as the run '%s'", run.name)
    show_new_lines = _log_follower(run)
    with RunWatcher(run) as watcher:
        while not watcher.ended:
            watcher.poll(show_new_lines)
    if (record := store.lookup("outcome", str(run.id))) is None:
        raise watcher.unexplained_end()
    return record.meta


def _check_before_upload(recipe: Recipe, store: Store) -> None:
    """Only with every source at hand: the fleet may reach some that this machine cannot."""
    parts = [recipe, *recipe.adapters.values(), *filter(None, [recipe.draft])]
    if all(part.reference.scheme == "folder" for part in parts):
        make_plan(recipe, store)


def reply_to_submitter(run_id: str, reply: Value, store: Store) -> None:
    """Leave a run's outcome where `run_and_follow` looks for it."""
    try:
        store.put(
            "outcome", run_id, None, StageOutput(meta=reply.model_dump(mode="json")), replace=True
        )
    except EnginesmithError as error:  # the store may be why the run failed
        log.warning("The outcome was not stored: %s", error)


def _log_follower(run: FlowRun) -> Callable[[], None]:
    """Follow a run's log, and those of the subflows that build its variants or candidates."""
    seen = Counter[UUID]()
    subflows = FlowRunFilter(parent_flow_run_id=FlowRunFilterParentFlowRunId(any_=[run.id]))

    def show_new_lines() -> None:
        with get_client(sync_client=True) as client:
            builds = [
                r for r in client.read_flow_runs(flow_run_filter=subflows) if not r.deployment_id
            ]
            for each in (*builds, run):
                only_this = LogFilter(flow_run_id=LogFilterFlowRunId(any_=[each.id]))
                for line in client.read_logs(only_this, offset=seen[each.id]):
                    seen[each.id] += 1
                    if "Traceback" not in line.message:
                        log.info("%s%s", "" if each is run else f"{each.name}: ", line.message)

    return show_new_lines
