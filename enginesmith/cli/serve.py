"""`enginesmith serve`."""

import json
import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enginesmith.cli.output import stderr, stdout
from enginesmith.errors import InputError, StageError

if TYPE_CHECKING:
    from enginesmith.engine.runtime import Bundle
    from enginesmith.serving.server import Server

app = typer.Typer()

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@app.command()
def serve(
    dest: Annotated[Path, typer.Argument(metavar="DEST", help="A fetched release.")],
    http_port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    grpc_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Default: the next port, or else any free one."),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Triton authenticates nobody.")
    ] = "127.0.0.1",
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Triton's log.")] = False,
) -> None:
    """Run Triton on a fetched release, with HTTP and gRPC, until a signal stops it."""
    from enginesmith.engine.runtime import Bundle
    from enginesmith.serving.server import serve as serving

    bundle = Bundle(dest)
    if not bundle.engine_dir.is_dir():
        raise InputError(f"{dest} is not a fetched release. Run `enginesmith fetch NAME DEST`.")
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _stop)
    on_line = stderr.print if verbose else None
    with (
        suppress(KeyboardInterrupt),
        serving(
            dest, host=host, http_port=http_port, grpc_port=grpc_port, on_line=on_line
        ) as server,
    ):
        stdout.print(_greeting(bundle, server))
        # Not a blocking wait, which a signal that lands on another thread would never interrupt.
        while not (failure := server.failure()):
            time.sleep(1)
        raise StageError(f"{failure} Run again with --verbose for its log.")


def _stop(*_: object) -> None:
    # A second signal must not interrupt the cleaning up that the first one starts.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _greeting(bundle: "Bundle", server: "Server") -> str:
    lines = [f"HTTP      {server.url}", f"gRPC      {server.grpc_address}"]
    if bundle.adapters:
        lines.append(f'Adapters  {", ".join(bundle.adapters)} (send "adapter": NAME)')
    if bundle.draft_dir:
        lines.append("Draft     the model tensorrt_llm_bls speculates; ensemble never does")
    model = "tensorrt_llm_bls" if bundle.draft_dir else "ensemble"
    body = shlex.quote(json.dumps({"text_input": "The sky is", "max_tokens": 16}))
    lines.append(f"Try       curl {server.url}/v2/models/{model}/generate -d {body}")
    return "\n".join(["Triton is answering. Stop it with Ctrl-C.", *lines])
