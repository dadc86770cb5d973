"""`enginesmith build`."""

import shlex
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.output import (
    JsonOption,
    RecipeArgument,
    StoreOption,
    VariantOption,
    print_json,
    stderr,
    stdout,
)
from enginesmith.errors import EnginesmithError
from enginesmith.fleet.connection import configure_prefect

if TYPE_CHECKING:
    from enginesmith.pipeline.context import Options
    from enginesmith.pipeline.shipping import AdapterChanges
    from enginesmith.pipeline.summary import BuildOutcome
    from enginesmith.recipe import Recipe
    from enginesmith.store import Record, Store

app = typer.Typer()

RevalidateOption = Annotated[
    bool, typer.Option("--revalidate", help="Run the gate even if its verdict is cached.")
]
RemoteOption = Annotated[
    bool, typer.Option("--remote", help="Upload local inputs, and run on the deployed fleet.")
]


@app.command()
def build(
    recipe: RecipeArgument,
    variant: VariantOption = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Build even if cached.")] = False,
    revalidate: RevalidateOption = False,
    channel: Annotated[str, typer.Option(help="The channel to move to the release.")] = "latest",
    remote: RemoteOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Download, convert, build, validate and publish, doing only what has not been done."""
    from enginesmith.pipeline.context import Options
    from enginesmith.pipeline.planning import load_checked
    from enginesmith.pipeline.shipping import AdapterChanges
    from enginesmith.store import open_store

    opened = open_store(store)
    recipes = load_checked(recipe, opened, variant)
    again = ["enginesmith", "build", str(recipe), "--revalidate"]
    again += ["--channel", channel] if channel != "latest" else []
    again += ["--store", opened.location] if store else []
    options = Options(
        reproduce=shlex.join(again), channel=channel, rebuild=rebuild, revalidate=revalidate
    )

    def run() -> "BuildOutcome":
        if not remote:
            return build_here([(each, AdapterChanges()) for each in recipes], opened, options)
        configure_prefect()
        from enginesmith.fleet.submit import submit_recipes

        return submit_recipes(recipes, opened, options)

    run_and_print(run, opened, as_json)


def build_here(
    builds: Sequence[tuple["Recipe", "AdapterChanges"]], store: "Store", options: "Options"
) -> "BuildOutcome":
    """Build a recipe, or each of its variants, on this machine."""
    from enginesmith.cli.local import build_in_turn
    from enginesmith.pipeline.start import BuildRequest
    from enginesmith.pipeline.summary import BuildOutcome

    requests, group = [], uuid.uuid4().hex[:12]
    for recipe, changes in builds:
        only = f" --variant {recipe.variant.name}" if recipe.variant else ""
        own = options.model_copy(update={"reproduce": options.reproduce + only, "group": group})
        requests.append(BuildRequest(recipe, own, changes))
    return BuildOutcome.of(build_in_turn(requests, store))


def run_and_print(run: Callable[[], "BuildOutcome"], store: "Store", as_json: bool) -> None:
    """Call `run`, print its outcome, and raise the error of a failed run."""
    with store.pins(), redirect_stdout(sys.stderr):  # a library's print must not spoil the JSON
        outcome = run()
        if (result := outcome.result) is not None:
            for name, document in result.get("variants", {None: result}).items():
                report = outcome.reports.get(name, outcome.report)
                document["report"] = report and _show_report(store, report)
    if result and as_json:
        print_json(result | {"error": outcome.failure and outcome.failure.message})
    elif result:
        stdout.print("\n".join(_describe(result)))
    if outcome.failure:
        raise outcome.failure.error()


def _describe(result: dict[str, Any]) -> Iterator[str]:
    from enginesmith.pipeline.summary import describe_release

    if "variants" in result:
        for name, document in result["variants"].items():
            yield f"variant {name}" + (": failed" if document["error"] else "")
            yield from (f"  {line}" for line in _describe(document) if document["tasks"])
        return
    yield from (f"{stage:<10}{state}" for stage, state in result["stages"].items())
    if result["report"]:
        yield f"report: {result['report']}"
    if result["release"]:
        yield f"release: {describe_release(result)}"


def _show_report(store: "Store", report: "Record") -> str | None:
    from enginesmith.gate.render import terminal
    from enginesmith.pipeline.stages.judge import read_report

    with suppress(EnginesmithError):  # the store may be why the run failed
        stderr.print(terminal(read_report(store, report)))
        return str(store.materialize(report) / "report.html")
    return None
