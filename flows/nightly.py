"""Every recipe, rebuilt where its inputs changed."""

import contextvars
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, cast

from prefect import flow
from prefect.artifacts import create_table_artifact
from prefect.blocks.core import Block
from pydantic import Field

from enginesmith.errors import EnginesmithError, StageError, TransientError
from enginesmith.fleet.handover import FleetRunner
from enginesmith.fleet.recipes import recipe_files, revalidation_command
from enginesmith.fleet.summary import Row, describe, digest
from enginesmith.fleet.token import load_hub_token
from enginesmith.flows.build import build_planned
from enginesmith.pipeline.context import Options
from enginesmith.pipeline.planning import plan_run
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.recipe import load_recipe
from enginesmith.store import open_store
from enginesmith.tasks.reporting import forward_logs
from enginesmith.tasks.retries import is_transient, with_retries

log = logging.getLogger(__name__)


@flow(name="rebuild-all", persist_result=False)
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
    load_hub_token()
    pool = ThreadPoolExecutor(concurrency)
    try:
        started = [
            pool.submit(contextvars.copy_context().run, _refresh, path, store, use_pools)
            for path in recipe_files(recipes)
        ]
        rows = [future.result() for future in started]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    headline, changes = digest(rows)
    create_table_artifact([dict(row) for row in rows], key="rebuild-all", description=headline)
    log.info("%s", headline)
    if notify and changes:
        cast(Any, Block.load(notify)).notify(changes, subject=f"enginesmith: {headline}")
    if any(row["outcome"] == "failed" for row in rows):
        raise StageError(f"{headline}\n{changes}")
    return rows


def _refresh(path: Path, location: str | None, use_pools: bool) -> Row:
    """An unchanged recipe costs a few reads of the store, and no Prefect run."""
    again = revalidation_command(str(path), store=location)
    options = Options(reproduce=again, scheduled=True, use_pools=use_pools)

    def refresh() -> RunSummary:
        store = open_store(location)
        with store.pins():
            runner = FleetRunner(plan_run(load_recipe(path), store, options))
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
