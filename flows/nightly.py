"""Every recipe, rebuilt where its inputs changed."""

import logging
from datetime import date
from pathlib import Path
from typing import Annotated, cast

from prefect import flow
from prefect.artifacts import create_table_artifact
from prefect.runtime import flow_run
from pydantic import Field

from enginesmith.errors import StageError
from enginesmith.fleet import notifications
from enginesmith.fleet.connection import surviving_outages
from enginesmith.fleet.nightly import Row, describe, digest, load_recipes
from enginesmith.fleet.recipes import recipe_files, revalidation_command
from enginesmith.fleet.token import load_hub_token, load_signing_key
from enginesmith.flows.build import build_planned
from enginesmith.flows.side_by_side import build_side_by_side
from enginesmith.pipeline.context import Options
from enginesmith.pipeline.start import BuildRequest
from enginesmith.pipeline.summary import Failure
from enginesmith.recipe import Recipe
from enginesmith.tasks.reporting import failed, forward_logs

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
        concurrency: How many recipes or variants are worked on at once.
        notify: A notification block, such as slack-webhook/engines, told of changes and failures.
        store: A folder or s3://bucket/prefix. Default: the worker's ENGINESMITH_STORE.
        use_pools: Run each step on its work pool, instead of all in this process.
    """
    forward_logs()
    try:
        load_hub_token()
        load_signing_key()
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
    files: dict[Path, list[Recipe] | Failure], concurrency: int, store: str | None, use_pools: bool
) -> list[Row]:
    rows, builds = [], []
    for path, recipes in files.items():
        if isinstance(recipes, Failure):
            rows.append(describe(path, recipes))
            continue
        for recipe in recipes:
            again = revalidation_command(str(path), variant=recipe.variant_name, store=store)
            options = Options(
                reproduce=again, scheduled=True, use_pools=use_pools, group=str(flow_run.id)
            )
            builds.append((path, BuildRequest(recipe, options)))
    runs = build_side_by_side([each for _, each in builds], build_planned, store, concurrency)
    rows += [describe(path, run) for (path, _), run in zip(builds, runs, strict=True)]
    return sorted(rows, key=lambda row: row["recipe"])
