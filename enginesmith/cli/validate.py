"""`enginesmith validate`."""

import os
import shlex
import sys
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.output import JsonOption, named_sources, print_json, stderr, stdout
from enginesmith.errors import InputError

if TYPE_CHECKING:
    from enginesmith.gate.settings import GateSettings

app = typer.Typer()


def _suite_option(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Suite")


@app.command()
def validate(
    engine_dir: Annotated[Path, typer.Argument(help="An engine folder, or a fetched release.")],
    model: Annotated[str, typer.Option(help="The original: a folder, s3:// prefix or Hub id.")],
    revision: Annotated[str | None, typer.Option(help="Of a model on the Hub.")] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=DIR", help="A PEFT adapter. Repeatable.")
    ] = None,
    merged: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="An adapter that was folded in. Repeatable."),
    ] = None,
    runtime: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: python and cpp.")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Tried after a failure, to see if conversion is at fault.")
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(help="A folder for the report and logs. Default: one in the work area."),
    ] = None,
    prompt: Annotated[list[str] | None, _suite_option("Added to the suite. Repeatable.")] = None,
    prompts_file: Annotated[Path | None, _suite_option("A text or JSON Lines file.")] = None,
    suite: Annotated[str | None, _suite_option("standard, or none: only your prompts.")] = None,
    max_new_tokens: Annotated[int | None, _suite_option("For each answer. Default: 32.")] = None,
    long_prompt_tokens: Annotated[int | None, _suite_option("A cap. Default: 4096.")] = None,
    long_generation_tokens: Annotated[int | None, _suite_option("A cap. Default: 128.")] = None,
    max_batch_size: Annotated[int | None, _suite_option("A cap. Default: 8.")] = None,
    tolerance: Annotated[float | None, _suite_option("Scales the limits. Default: 1.")] = None,
    timeout_seconds: Annotated[int | None, _suite_option("Per runtime. Default: 1800.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that an engine answers like the original model, and say why if it does not."""
    from enginesmith.gate.render import terminal, write_report
    from enginesmith.pipeline.standalone import Originals, validate_folder
    from enginesmith.prompts import read_prompts

    settings = _settings(
        runtimes=runtime or None,
        prompts=[*(prompt or ()), *(read_prompts(prompts_file) if prompts_file else ())],
        suite=suite,
        max_new_tokens=max_new_tokens,
        long_prompt_tokens=long_prompt_tokens,
        long_generation_tokens=long_generation_tokens,
        max_batch_size=max_batch_size,
        tolerance=tolerance,
        timeout_seconds=timeout_seconds,
    )
    originals = Originals(
        model=model,
        revision=revision,
        adapters=named_sources(adapter or [], "--adapter"),
        merged=merged or (),
    )
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    folder = _report_folder(report, stamp)
    outcome = validate_folder(
        engine_dir,
        originals,
        settings,
        folder / f"logs-{stamp}",
        checkpoint=checkpoint,
        reproduce=shlex.join(["enginesmith", *sys.argv[1:]]),
    )
    write_report(outcome, folder)
    console = stderr if as_json else stdout
    console.print(terminal(outcome))
    console.print(f"Report: {folder / 'report.html'}")
    if as_json:
        print_json(outcome.model_dump(mode="json") | {"report": folder / "report.html"})
    if not outcome.passed:
        raise typer.Exit(1)


def _settings(**options: Any) -> "GateSettings":
    from pydantic import ValidationError

    from enginesmith.gate.settings import GateSettings

    try:
        return GateSettings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).replace("prompts", "prompt").replace("_", "-")
        raise InputError(f"--{option}: {first['msg'].removeprefix('Value error, ')}.") from None


def _report_folder(chosen: Path | None, name: str) -> Path:
    """Checked now, so that no run is lost for want of it; made only when there is something."""
    from enginesmith.settings import load_settings

    folder = (chosen or load_settings().home / "reports" / name).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write the report in {nearest}. Give --report another folder.")
    return folder
