"""The flow that chooses a recipe's build flags by measurement."""

from collections.abc import Sequence
from typing import Annotated, Any, cast

from prefect import flow
from prefect.runtime import flow_run
from pydantic import Field

from enginesmith.errors import EnginesmithError
from enginesmith.fleet.recipes import find_builds, name_of
from enginesmith.fleet.submit import reply_to_submitter
from enginesmith.fleet.token import load_hub_token
from enginesmith.flows.build import build_planned
from enginesmith.flows.side_by_side import build_side_by_side
from enginesmith.pipeline.context import Options
from enginesmith.pipeline.start import BuildRequest
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.store import open_store
from enginesmith.tasks.reporting import failed, forward_logs, label_run, post_text
from enginesmith.tuning import views
from enginesmith.tuning.result import Tuning
from enginesmith.tuning.search import tune


@flow(
    name="tune-recipe",
    flow_run_name=lambda: f"tune {name_of(flow_run.parameters['recipe'])}",
    persist_result=False,
)
def tune_recipe(
    recipe: str | dict[str, Any],
    variant: str | None = None,
    budget: Annotated[int, Field(ge=1)] = 6,
    store: str | None = None,
    recipes: str | None = None,
    use_pools: bool = False,
) -> dict[str, Any]:
    """Build, gate and measure a few forms of a recipe, and choose the best. Nothing is published.

    Args:
        recipe: A recipe's name or path, the whole recipe, or a release as NAME@CHANNEL.
        variant: The variant to tune. Without it, a recipe's variants are themselves the candidates.
        budget: The most candidates to build, counting the recipe as it is.
        store: A folder or s3://bucket/prefix. Default: the worker's ENGINESMITH_STORE.
        recipes: The folder of named recipes. Default: the worker's ENGINESMITH_RECIPES.
        use_pools: Run each step on its work pool, instead of all in this process.
    """
    forward_logs()
    load_hub_token()
    opened = open_store(store)

    def build(requests: Sequence[BuildRequest]) -> list[RunSummary]:
        # Candidates that shared a machine would slow each other's benchmarks.
        gpu = requests[0].recipe.toolchain.gpu or "cpu"
        at_once = len(requests) if use_pools and not gpu.startswith("cpu") else 1
        return build_side_by_side(requests, build_planned, store, at_once)

    with opened.pins():
        try:
            found = [
                each for each, _ in find_builds(recipe, recipes, opened, {}, None, (), variant)
            ]
            label_run(found[0].name, title=f"tune {found[0].name}")
            tuning = tune(found, opened, Options(use_pools=use_pools), budget, build)
            post_text(f"tuning {tuning.name}", views.table(tuning))
        except EnginesmithError as error:
            tuning = Tuning(name=name_of(recipe), failure=Failure.of(error))
        reply_to_submitter(str(flow_run.id), tuning, opened)
    return cast(
        dict[str, Any], failed(tuning.failure) if tuning.failure else views.document(tuning)
    )
