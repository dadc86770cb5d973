"""`enginesmith report`."""

from pathlib import Path
from typing import Annotated

import typer

from enginesmith.cli.output import JsonOption, StoreOption, VariantOption, print_json, stdout

app = typer.Typer()


@app.command()
def report(
    name: Annotated[str, typer.Argument(help="The recipe's name.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder to write to. Default: one in the work area."),
    ] = None,
    run: Annotated[str | None, typer.Option(help="A run's id. Default: the last run.")] = None,
    variant: VariantOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Get the last run's report and logs from the store, also of a run that failed."""
    from enginesmith.pipeline.reports import export_run, find_runs
    from enginesmith.pipeline.summary import describe_release
    from enginesmith.redaction import printable
    from enginesmith.settings import load_settings
    from enginesmith.store import open_store

    opened = open_store(store)
    runs, documents, lines = find_runs(opened, name, run, variant), [], []
    for summary in runs:
        folder = (output or load_settings().home / "reports" / f"{name}-{summary.id}").absolute()
        folder /= str(summary.variant_name) if output and len(runs) > 1 else ""
        page, logs = export_run(opened, summary, folder), folder / "logs"
        failure = summary.failure and summary.failure.message
        documents.append(summary.document | {"failure": failure, "report": page, "logs": logs})
        what = f"{name} ({summary.variant_name})" if summary.variant else name
        ending = f"failed: {failure}" if failure else f"gave {describe_release(summary.document)}."
        lines += [f"The run of {what} from {summary.started_at:%Y-%m-%d %H:%M %Z} {ending}"]
        lines += [f"report: {page}", f"logs: {logs}"]
    if as_json:
        # The top of the document is the run to read first.
        first = next((each for each in documents if each["failure"]), documents[0])
        variants = {each["variant"]: each for each in documents}
        print_json(first | ({"variants": variants} if first["variant"] else {}))
    else:
        stdout.print(printable("\n".join(lines)))
