"""`enginesmith build`."""

import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from enginesmith.cli.output import (
    JsonOption,
    RecipeArgument,
    StoreOption,
    print_json,
    stderr,
    stdout,
)
from enginesmith.errors import EnginesmithError
from enginesmith.fleet.connection import check_connection, configure_prefect

if TYPE_CHECKING:
    from enginesmith.pipeline.context import Context, Options
    from enginesmith.pipeline.runner import Runner
    from enginesmith.pipeline.shipping import AdapterChanges
    from enginesmith.pipeline.summary import RunSummary
    from enginesmith.recipe import Recipe
    from enginesmith.store import Record, Store

app = typer.Typer()
log = logging.getLogger(__name__)

RevalidateOption = Annotated[
    bool, typer.Option("--revalidate", help="Run the gate even if its verdict is cached.")
]
RemoteOption = Annotated[
    bool, typer.Option("--remote", help="Upload local inputs, and run on the deployed fleet.")
]


@app.command()
def build(
    recipe: RecipeArgument,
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
    loaded = load_checked(recipe, opened)
    again = ["enginesmith", "build", str(recipe), "--revalidate"]
    again += ["--channel", channel] if channel != "latest" else []
    again += ["--store", opened.location] if store else []
    options = Options(
        reproduce=shlex.join(again), channel=channel, rebuild=rebuild, revalidate=revalidate
    )
    run_build(loaded, opened, options, AdapterChanges(), remote=remote, as_json=as_json)


def run_build(
    recipe: "Recipe | None",
    store: "Store",
    options: "Options",
    changes: "AdapterChanges",
    *,
    remote: bool,
    as_json: bool,
) -> None:
    """Build here or on the fleet, print the outcome, and raise the error of a failed run."""
    from enginesmith.pipeline.start import plan_run
    from enginesmith.pipeline.summary import describe_release

    with store.pins(), redirect_stdout(sys.stderr):  # a library's print must not spoil the JSON
        if remote:
            configure_prefect()
            from enginesmith.fleet.submit import submit

            result, report, failure = submit(recipe, store, options, changes)
        else:
            assert recipe is not None
            summary = _build_here(plan_run(recipe, store, options, changes))
            result, report, failure = summary.document, summary.report, summary.failure
        result["report"] = report and _show_report(store, report)
    if as_json:
        print_json(result | {"error": failure and failure.message})
    else:
        lines = [f"{stage:<10}{state}" for stage, state in result["stages"].items()]
        lines += [f"report: {result['report']}"] if result["report"] else []
        lines += [f"release: {describe_release(result)}"] if result["release"] else []
        stdout.print("\n".join(lines))
    if failure:
        raise failure.error()


def _build_here(context: "Context") -> "RunSummary":
    from enginesmith.pipeline.runner import Runner

    for warning in context.plan.warnings:
        log.warning("warning: %s", warning)
    return Runner(context).complete(_run_flow)


def _run_flow(runner: "Runner") -> None:
    with _prefect_api(runner.context.store) as wait_until_ready:
        from enginesmith.flows.build import build_planned

        wait_until_ready()
        build_planned(runner)


@contextmanager
def _prefect_api(store: "Store") -> Iterator[Callable[[], None]]:
    from enginesmith.fleet.temporary_server import temporary_server

    configure_prefect()
    if os.environ.get("PREFECT_API_URL"):
        yield check_connection
    else:
        with store.scratch() as folder, temporary_server(folder) as wait_until_ready:
            yield wait_until_ready


def _show_report(store: "Store", report: "Record") -> str | None:
    from enginesmith.gate.render import terminal
    from enginesmith.pipeline.stages.judge import read_report

    with suppress(EnginesmithError):  # the store may be why the run failed
        stderr.print(terminal(read_report(store, report)))
        return str(store.materialize(report) / "report.html")
    return None
