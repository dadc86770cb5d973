"""The `enginesmith` command: gathers the commands and turns failures into exit codes."""

import importlib.util
import logging
import sys

import typer

from enginesmith.cli.output import stderr
from enginesmith.errors import EnginesmithError
from enginesmith.redaction import redact

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def enginesmith() -> None:
    """Build, validate and publish TensorRT-LLM engines from a recipe."""


for _name in (
    "build",
    "convert",
    "validate",
    "fetch",
    "registry",
    "serve",
    "bench",
    "doctor",
    "deploy",
):
    if importlib.util.find_spec(f"enginesmith.cli.{_name}"):
        app.add_typer(importlib.import_module(f"enginesmith.cli.{_name}").app)


def main() -> None:
    logging.getLogger("enginesmith").addHandler(logging.StreamHandler())
    logging.getLogger("enginesmith").setLevel(logging.INFO)
    try:
        app(prog_name="enginesmith")
    except EnginesmithError as error:
        stderr.print(f"error: {redact(str(error))}")
        sys.exit(error.exit_code)
