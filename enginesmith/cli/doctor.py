"""`enginesmith doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from enginesmith.cli.output import JsonOption, StoreOption, print_json, stdout

app = typer.Typer()

_STYLES = {"ok": "green", "note": "cyan", "missing": "yellow", "mismatch": "red"}


@app.command()
def doctor(
    dest: Annotated[
        Path | None, typer.Argument(help="A fetched release to compare this machine with.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what this machine can build and run. With DEST, exit 1 if that release will not load."""
    from enginesmith.doctor.machine import examine_machine
    from enginesmith.doctor.release import examine_release
    from enginesmith.errors import StageError
    from enginesmith.redaction import printable

    findings = examine_release(dest) if dest else examine_machine(store)
    problems = [finding.subject for finding in findings if finding.is_problem]
    if as_json:
        verdict = {"loads": not problems} if dest else {}
        print_json({**verdict, "findings": [finding.model_dump() for finding in findings]})
    else:
        width = max(len(finding.subject) for finding in findings)
        for finding in findings:
            stdout.print(f"{finding.status:<10}", style=_STYLES[finding.status], end="")
            detail = " ".join(finding.detail.splitlines())
            stdout.print(printable(f"{finding.subject:<{width}}  {detail}"))
    if dest and problems:
        raise StageError(
            f"{dest} is not fit for this machine: see {', '.join(problems)}. Match the release's "
            "environment, or ask its publisher for a build for this one."
        )
