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
from enginesmith.redaction import register_secret

if TYPE_CHECKING:
    from enginesmith.gate.settings import GateSettings

app = typer.Typer()


def _suite_option(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Suite")


def _server_option(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="A running server")


@app.command()
def validate(
    model: Annotated[str, typer.Option(help="The original: a folder, s3:// prefix or Hub id.")],
    engine_dir: Annotated[
        Path | None, typer.Argument(help="An engine folder, or a fetched release. Or give --url.")
    ] = None,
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
        Path | None,
        typer.Option(
            help="What the engine was built from, or a server's GGUF file. A quantized one is "
            "judged against it. For any other, it shows whether conversion is at fault."
        ),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(help="A folder for the report and logs. Default: one in the work area."),
    ] = None,
    url: Annotated[
        str | None,
        _server_option(
            "An OpenAI-compatible server, such as http://localhost:8000/v1. Its key is read from "
            "ENGINESMITH_API_KEY."
        ),
    ] = None,
    served_model: Annotated[str | None, _server_option("Which model, if it has several.")] = None,
    dtype: Annotated[str | None, _server_option("What it computes in. Default: bfloat16.")] = None,
    quantization: Annotated[
        str | None, _server_option("int8, int4 or fp8, if there is no --checkpoint to give.")
    ] = None,
    prompt: Annotated[list[str] | None, _suite_option("Added to the suite. Repeatable.")] = None,
    prompts_file: Annotated[Path | None, _suite_option("A text or JSON Lines file.")] = None,
    suite: Annotated[str | None, _suite_option("standard, or none: only your prompts.")] = None,
    max_new_tokens: Annotated[int | None, _suite_option("For each answer. Default: 32.")] = None,
    long_prompt_tokens: Annotated[int | None, _suite_option("A cap. Default: 4096.")] = None,
    max_long_prompt_tokens: Annotated[
        int | None, _suite_option("How far it grows to cross a window. Default: 40000.")
    ] = None,
    long_generation_tokens: Annotated[int | None, _suite_option("A cap. Default: 128.")] = None,
    max_batch_size: Annotated[int | None, _suite_option("A cap. Default: 8.")] = None,
    tolerance: Annotated[float | None, _suite_option("Scales the limits. Default: 1.")] = None,
    log_probs: Annotated[bool, _suite_option("Judge log-probabilities too.")] = True,
    max_kl_divergence: Annotated[
        float | None, _suite_option("A limit on a quantized checkpoint's loss in quality.")
    ] = None,
    timeout_seconds: Annotated[int | None, _suite_option("Per runtime. Default: 1800.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that an engine or a server answers like the original model, and say why if not."""
    from enginesmith.gate.render import terminal, write_report
    from enginesmith.pipeline.standalone import Originals, validate_folder
    from enginesmith.prompts import read_prompts

    for_servers = {"--served-model": served_model, "--dtype": dtype, "--quantization": quantization}
    _check_target(engine_dir, url, runtime, for_servers)
    settings = _settings(
        runtimes=runtime or None,
        prompts=[*(prompt or ()), *(read_prompts(prompts_file) if prompts_file else ())],
        suite=suite,
        max_new_tokens=max_new_tokens,
        long_prompt_tokens=long_prompt_tokens,
        long_generation_tokens=long_generation_tokens,
        max_batch_size=max_batch_size,
        tolerance=tolerance,
        max_long_prompt_tokens=max_long_prompt_tokens,
        log_probs=log_probs,
        max_kl_divergence=max_kl_divergence,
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
    logs, reproduce = folder / f"logs-{stamp}", shlex.join(["enginesmith", *sys.argv[1:]])
    if engine_dir is not None:
        outcome = validate_folder(
            engine_dir, originals, settings, logs, checkpoint=checkpoint, reproduce=reproduce
        )
    else:
        from enginesmith.pipeline.standalone_server import Server, validate_server

        server = Server(
            url=url or "",
            api_key=_api_key(),
            model=served_model,
            dtype=dtype,
            quantization=quantization,
            checkpoint=checkpoint,
        )
        outcome = validate_server(server, originals, settings, logs, reproduce)
    write_report(outcome, folder)
    console = stderr if as_json else stdout
    console.print(terminal(outcome))
    console.print(f"Report: {folder / 'report.html'}")
    if as_json:
        print_json(outcome.model_dump(mode="json") | {"report": folder / "report.html"})
    if not outcome.passed:
        raise typer.Exit(1)


def _check_target(
    engine_dir: Path | None,
    url: str | None,
    runtimes: list[str] | None,
    for_servers: dict[str, str | None],
) -> None:
    if (engine_dir is None) == (url is None):
        raise InputError("Give either an engine's folder or --url, to say what is to be checked.")
    if url is not None and set(runtimes or ()) - {"openai"}:
        raise InputError("--runtime: a server is asked through OpenAI's protocol. Remove it.")
    given = [option for option, value in for_servers.items() if value is not None]
    if url is None and given:
        raise InputError(f"{given[0]} describes a server, and goes with --url. Remove it.")


def _api_key() -> str | None:
    name = "ENGINESMITH_API_KEY"  # never OPENAI_API_KEY, which is not meant for this server
    if not (key := os.environ.get(name, "").strip()):
        return None
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{name} holds a character that HTTP cannot carry. Copy it again.")
    register_secret(key)
    return key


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
