"""`enginesmith serve`."""

import json
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enginesmith.cli.output import stderr, stdout
from enginesmith.errors import InputError, StageError

if TYPE_CHECKING:
    from enginesmith.engine.runtime import Bundle
    from enginesmith.serving.front.server import Endpoint
    from enginesmith.serving.server import Server

app = typer.Typer()

_HTTP_PORT = 8000
_KEY_VARIABLE = "ENGINESMITH_API_KEY"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@app.command()
def serve(
    dest: Annotated[Path, typer.Argument(metavar="DEST", help="A fetched release.")],
    openai_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Also serve OpenAI's API here. 0 picks a free one."),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar=_KEY_VARIABLE,
            help="Clients of the OpenAI port must send this key. Triton then stays on loopback.",
        ),
    ] = None,
    http_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Triton's. Default: 8000. 0 picks a free one."),
    ] = None,
    grpc_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Default: the next port, or else any free one."),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Triton authenticates nobody.")
    ] = "127.0.0.1",
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the server's log.")] = False,
) -> None:
    """Serve a fetched release with Triton and, if asked, OpenAI's API, until a signal stops it.

    A release without an engine has only OpenAI's API, by default on port 8000.
    """
    from enginesmith.engine.runtime import Bundle
    from enginesmith.serving.ports import LOOPBACK, listen
    from enginesmith.serving.server import serve as serve_triton

    on_line = stderr.print if verbose else None
    if not Bundle(dest).has_engine:
        if http_port is not None or grpc_port is not None:
            raise InputError(f"{dest} has no engine, and so no Triton. Give only --openai-port.")
        port = _HTTP_PORT if openai_port is None else openai_port
        api_key = None if api_key is None else _usable_key(api_key, port)
        _serve_without_engine(dest, host, port, api_key, on_line)
        return
    if not (dest / "engine").is_dir():
        raise InputError(f"{dest} is not a fetched release. Run `enginesmith fetch NAME DEST`.")
    api_key = None if api_key is None else _usable_key(api_key, openai_port)
    triton_host = LOOPBACK if api_key else host  # its ports would be a way around the key
    if openai_port is None:
        http_port = _HTTP_PORT if http_port is None else http_port
    else:
        with listen(host, openai_port):
            http_port, grpc_port = _ports_beside_front(triton_host, http_port, grpc_port)
        from enginesmith.serving.front.server import serve_front
        from enginesmith.serving.front.triton import TritonBackend
    with _until_signalled() as stack:
        server = stack.enter_context(
            serve_triton(
                dest, host=triton_host, http_port=http_port, grpc_port=grpc_port, on_line=on_line
            )
        )
        endpoint = None
        if openai_port is not None:
            backend = TritonBackend(server)
            endpoint = stack.enter_context(
                serve_front(server.release, backend, host=host, port=openai_port, api_key=api_key)
            )
        stdout.print(_greeting(server, endpoint, has_key=api_key is not None))
        _watch(server.failure)


def _serve_without_engine(
    dest: Path, host: str, port: int, api_key: str | None, on_line: Callable[[str], None] | None
) -> None:
    from enginesmith.serving.front.server import serve_front
    from enginesmith.serving.ports import listen
    from enginesmith.serving.trtllm_serve.backend import TrtllmServeBackend
    from enginesmith.serving.trtllm_serve.server import serve_weights

    listen(host, port).close()  # refused now, and not after minutes of loading
    with _until_signalled() as stack:
        server = stack.enter_context(serve_weights(dest, on_line=on_line))
        release, backend = server.release, TrtllmServeBackend(server)
        endpoint = stack.enter_context(
            serve_front(release, backend, host=host, port=port, api_key=api_key)
        )
        lines = _describe_front(release, endpoint, has_key=api_key is not None)
        stdout.print("\n".join(["trtllm-serve is answering. Stop it with Ctrl-C.", *lines]))
        _watch(server.failure)


@contextmanager
def _until_signalled() -> Iterator[ExitStack]:
    """Yield a stack of servers, which a signal closes and which then ends the block quietly."""
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _stop)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        yield stack


def _watch(why_failed: Callable[[], str | None]) -> None:
    # Not a blocking wait, which a signal that lands on another thread would never interrupt.
    while not (failure := why_failed()):
        time.sleep(1)
    raise StageError(f"{failure} Run again with --verbose for its log.")


def _usable_key(api_key: str, openai_port: int | None) -> str | None:
    if openai_port is None:
        if api_key != os.environ.get(_KEY_VARIABLE):  # which may be meant for `validate --url`
            raise InputError("--api-key guards only --openai-port. Add that, or give no key.")
        stderr.print(f"warning: {_KEY_VARIABLE} guards only --openai-port, not Triton's ports.")
        return None
    if not re.fullmatch(r"[!-~]+", api_key.strip()):
        raise InputError("The API key must be printable ASCII without spaces, and not empty.")
    return api_key.strip()


def _ports_beside_front(host: str, http_port: int | None, grpc_port: int | None) -> tuple[int, int]:
    """Triton's usual port is not insisted on, as the front or another release may have it."""
    from enginesmith.serving.ports import triton_ports

    if http_port is None:
        with suppress(InputError):
            return triton_ports(host, _HTTP_PORT, grpc_port)
    return triton_ports(host, http_port, grpc_port)


def _stop(*_: object) -> None:
    # A second signal must not interrupt the cleaning up that the first one starts.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _greeting(server: "Server", endpoint: "Endpoint | None", *, has_key: bool) -> str:
    release = server.release
    lines = [f"HTTP      {server.url}", f"gRPC      {server.grpc_address}"]
    if release.draft_dir:
        lines.append("Draft     the model tensorrt_llm_bls speculates; ensemble never does")
    if endpoint:
        lines += _describe_front(release, endpoint, has_key=has_key)
    else:
        if release.adapters:
            lines.append(f'Adapters  {", ".join(release.adapters)} (send "adapter": NAME)')
        model = "tensorrt_llm_bls" if release.draft_dir else "ensemble"
        lines.append(_try(f"{server.url}/v2/models/{model}/generate", {"text_input": "The sky is"}))
    return "\n".join(["Triton is answering. Stop it with Ctrl-C.", *lines])


def _describe_front(release: "Bundle", endpoint: "Endpoint", *, has_key: bool) -> list[str]:
    key = f' -H "Authorization: Bearer ${_KEY_VARIABLE}"' if has_key else ""
    body = {"model": endpoint.model, "messages": [{"role": "user", "content": "Hello"}]}
    return [
        f"OpenAI    {endpoint.url}{' (needs the API key)' if has_key else ''}",
        f"Models    {', '.join([endpoint.model, *release.adapters])}",
        _try(f"{endpoint.url}/chat/completions{key}", body),
    ]


def _try(request: str, body: dict[str, Any]) -> str:
    return f"Try       curl {request} -d {shlex.quote(json.dumps({**body, 'max_tokens': 16}))}"
