"""The `enginesmith` command: gathers the commands and turns failures into exit codes."""

import importlib.util
import io
import logging
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from enginesmith.cli import (
    bench,
    build,
    convert,
    deploy,
    doctor,
    fetch,
    output,
    recipes,
    registry,
    report,
    serve,
    ship,
    sign,
    tune,
    validate,
)
from enginesmith.errors import EnginesmithError, InputError
from enginesmith.fetching.kserve import SCHEME
from enginesmith.redaction import printable
from enginesmith.startup import collect_garbage_rarely

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for _module in (
    recipes,
    build,
    ship,
    tune,
    report,
    convert,
    validate,
    fetch,
    registry,
    sign,
    serve,
    bench,
    doctor,
    deploy,
):
    app.add_typer(_module.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from enginesmith.machine import installed_version

        output.stdout.print(f"enginesmith {installed_version('enginesmith')}")
        raise typer.Exit


@app.callback()
def enginesmith(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Build, validate and publish TensorRT-LLM engines from a recipe."""


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main() -> None:
    if sys.argv[1:] and sys.argv[1].startswith(SCHEME):  # all that KServe passes is URI DEST
        sys.argv.insert(1, "fetch")
    collect_garbage_rarely()
    if sys.argv[1:2] in (["convert"], ["fetch"], ["list"], ["plan"]):  # mostly imports
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # searching every installed package
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may not be able to show users' text
        sys.stdout.reconfigure(errors="backslashreplace")
    progress = logging.StreamHandler()
    progress.setFormatter(_Redacting())
    logging.getLogger("enginesmith").addHandler(progress)
    logging.getLogger("enginesmith").setLevel(logging.INFO)
    # PyTorch's threads otherwise spin while they wait, and crawl on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Unwind, so that leases are released and half-written folders removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="enginesmith")
    except EnginesmithError as error:
        _fail(error)
    except ModuleNotFoundError as error:
        if all(map(importlib.util.find_spec, ("prefect", "torch", "transformers"))):
            raise
        _fail(
            InputError(
                f"This command needs {error.name}, which the plain install leaves out. Install "
                "enginesmith with its `pipeline` extra."
            )
        )
    except OSError as error:
        from enginesmith.store.disk import disk_errors

        try:
            with disk_errors("enginesmith"):
                raise error
        except EnginesmithError as explained:
            _fail(explained)


def _fail(error: EnginesmithError) -> NoReturn:
    if "--json" in sys.argv and not output.printed_json:
        output.print_json({"error": str(error)})
    output.stderr.print(f"error: {error}")
    sys.exit(error.exit_code)
