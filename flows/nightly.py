"""Every recipe, rebuilt where its inputs changed."""

import contextvars
import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from typing import Annotated, cast

from prefect import flow
from prefect.artifacts import create_table_artifact
from pydantic import Field

from enginesmith.errors import EnginesmithError, StageError, TransientError
from enginesmith.fleet import notifications
from enginesmith.fleet.connection import surviving_outages
from enginesmith.fleet.handover import FleetRunner
from enginesmith.fleet.nightly import Row, describe, digest, load_recipes
from enginesmith.fleet.recipes import recipe_files, revalidation_command
from enginesmith.fleet.token import load_hub_token
from enginesmith.flows.build import build_planned
from enginesmith.pipeline.context import Options
from enginesmith.pipeline.start import plan_run
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.recipe import Recipe
from enginesmith.store import open_store
from enginesmith.tasks.reporting import failed, forward_logs
from enginesmith.tasks.retries import is_transient, with_retries

log = logging.getLogger(__name__)


@flow(name="rebuild-all", flow_run_name=lambda: f"nightly {date.today()}", persist_result=False)
def rebuild_all(
    recipes: str | None = None,
    concurrency: Annotated[int, Field(ge=1)] = 2,
    notify: str | None = None,
    store: str | None = None,
    use_pools: bool = False,
) -> list[Row]:
    """Rebuild each recipe whose model, adapters, flags or toolchain changed.

    Args:
        recipes: The folder of recipes. Default: the worker's ENGINESMITH_RECIPES.
        concurrency: How many recipes are worked on at once.
        notify: A notification block, such as slack-webhook/engines, told of changes and failures.
        store: A folder or s3://bucket/prefix. Default: the worker's ENGINESMITH_STORE.
        use_pools: Run each step on its work pool, instead of all in this process.
    """
    forward_logs()
    try:
        load_hub_token()
        rows = _refresh_all(load_recipes(recipe_files(recipes)), concurrency, store, use_pools)
    except Exception as error:
        if notify:
            notifications.notify(notify, "the nightly failed", Failure.of(error).message)
        raise
    headline, changes = digest(rows)
    log.info("%s", headline)
    if notify and changes:
        notifications.notify(notify, headline, changes)
    table = [dict(row) for row in rows]
    surviving_outages(lambda: create_table_artifact(table, key="rebuild-all", description=headline))
    if any(row["outcome"] == "failed" for row in rows):
        return cast(list[Row], failed(Failure.of(StageError(f"{headline}\n{changes}"))))
    return rows


def _refresh_all(
    recipes: dict[Path, Recipe | Failure], concurrency: int, store: str | None, use_pools: bool
) -> list[Row]:
    pool = ThreadPoolExecutor(concurrency)
    try:
        started = [
            pool.submit(contextvars.copy_context().run, _refresh, path, recipe, store, use_pools)
            for path, recipe in recipes.items()
        ]
        return [future.result() for future in started]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _refresh(path: Path, recipe: Recipe | Failure, location: str | None, use_pools: bool) -> Row:
    """An unchanged recipe costs a few reads of the store, and no Prefect run."""
    if isinstance(recipe, Failure):
        return describe(path, recipe)
    again = revalidation_command(str(path), store=location)
    options = Options(reproduce=again, scheduled=True, use_pools=use_pools)

    def refresh() -> RunSummary:
        store = open_store(location)
        with store.pins():
            runner = FleetRunner(plan_run(recipe, store, options))
            summary = runner.complete(build_planned)
        # A flow run has had its own retries.
        if is_transient(summary.failure) and not (runner.progress and runner.progress.pending):
            raise TransientError(str(summary.failure and summary.failure.message))
        return summary

    try:
        return describe(path, with_retries(refresh))
    except Exception as error:  # one recipe's failure must not stop the others
        log.error("%s: %s", path, error, exc_info=not isinstance(error, EnginesmithError))
        return describe(path, Failure.of(error))
