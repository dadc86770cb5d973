"""`enginesmith report`."""

from pathlib import Path
from typing import Annotated

import typer

from enginesmith.cli.output import JsonOption, StoreOption, print_json, stdout

app = typer.Typer()


@app.command()
def report(
    name: Annotated[str, typer.Argument(help="The recipe's name.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder to write to. Default: one in the work area."),
    ] = None,
    run: Annotated[str | None, typer.Option(help="A run's id. Default: the last run.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Get the last run's report and logs from the store, also of a run that failed."""
    from enginesmith.pipeline.reports import export_run, find_run
    from enginesmith.pipeline.summary import describe_release
    from enginesmith.redaction import printable
    from enginesmith.settings import load_settings
    from enginesmith.store import open_store

    opened = open_store(store)
    summary = find_run(opened, name, run)
    folder = (output or load_settings().home / "reports" / f"{name}-{summary.id}").absolute()
    page = export_run(opened, summary, folder)
    failure = summary.failure and summary.failure.message
    if as_json:
        print_json(summary.document | {"failure": failure, "report": page, "logs": folder / "logs"})
        return
    stdout.print(f"The run of {name} from {summary.started_at:%Y-%m-%d %H:%M %Z}", end=" ")
    ending = f"failed: {failure}" if failure else f"gave {describe_release(summary.document)}."
    stdout.print(printable(f"{ending}\nreport: {page}\nlogs: {folder / 'logs'}"))
