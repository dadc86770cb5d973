"""`build`."""

import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Annotated, Any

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
    from enginesmith.pipeline.job import Ending, Job
    from enginesmith.store import Record, Store

app = typer.Typer()
log = logging.getLogger(__name__)

_CHANNEL_NEWS = {
    "moved": "now points at it",
    "unchanged": "already points at it",
    "held": "was rolled back, and stays",
    "superseded": "stays, because it was moved after this run began",
}


@app.command()
def build(
    recipe: RecipeArgument,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Build even if cached.")] = False,
    revalidate: Annotated[
        bool, typer.Option("--revalidate", help="Run the gate even if its verdict is cached.")
    ] = False,
    channel: Annotated[str, typer.Option(help="The channel to move to the release.")] = "latest",
    remote: Annotated[
        bool, typer.Option("--remote", help="Upload local inputs, and run on the deployed fleet.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Download, convert, build, validate and publish, doing only what has not been done."""
    from enginesmith.pipeline.job import Options
    from enginesmith.pipeline.start import start_job
    from enginesmith.recipe import load_recipe
    from enginesmith.store import open_store

    loaded, opened = load_recipe(recipe), open_store(store)
    again = ["enginesmith", "build", str(recipe), "--revalidate"]
    again += ["--channel", channel] if channel != "latest" else []
    again += ["--store", opened.location] if store else []
    options = Options(
        reproduce=shlex.join(again), channel=channel, rebuild=rebuild, revalidate=revalidate
    )
    with opened.pins(), redirect_stdout(sys.stderr):  # a library's print must not spoil the JSON
        if remote:
            configure_prefect()
            from enginesmith.fleet.submit import submit

            result, report, failure = submit(loaded, opened, options)
        else:
            result, report, failure = _build_here(start_job(loaded, opened, options))
        result["report"] = report and _show_report(opened, report)
    if as_json:
        print_json(result | {"error": failure and str(failure)})
    else:
        stdout.print("\n".join(_describe(result)))
    if failure:
        raise failure


def _build_here(job: "Job") -> "Ending":
    from enginesmith.pipeline.job import Ending
    from enginesmith.pipeline.stages.publish import publish
    from enginesmith.pipeline.start import needs_work

    for warning in job.plan.warnings:
        log.warning("warning: %s", warning)
    failure = None
    try:
        if needs_work(job):
            _run_flow(job)
        else:
            publish(job)
    except EnginesmithError as error:
        failure = error
    return Ending(job.result, job.report, failure)


def _run_flow(job: "Job") -> None:
    with _prefect_api(job) as wait_until_ready:
        from enginesmith.flows.build import build_planned

        wait_until_ready()
        build_planned(job)


@contextmanager
def _prefect_api(job: "Job") -> Iterator[Callable[[], None]]:
    from enginesmith.fleet.temporary_server import temporary_server

    configure_prefect()
    if os.environ.get("PREFECT_API_URL"):
        yield check_connection
    else:
        with job.store.scratch() as folder, temporary_server(folder) as wait_until_ready:
            yield wait_until_ready


def _show_report(store: "Store", report: "Record") -> str | None:
    from enginesmith.gate.render import terminal
    from enginesmith.pipeline.reports import read_report

    with suppress(EnginesmithError):  # the store may be why the run failed
        stderr.print(terminal(read_report(store, report)))
        return str(store.materialize(report) / "report.html")
    return None


def _describe(result: dict[str, Any]) -> Iterator[str]:
    yield from (f"{stage:<10}{state}" for stage, state in result["stages"].items())
    if result.get("report"):
        yield f"report: {result['report']}"
    if result["release"]:
        channel = result["channel"]
        news = _CHANNEL_NEWS[channel["outcome"]]
        yield f"release: {result['name']}@{result['release'][:12]} ({channel['name']} {news})"
