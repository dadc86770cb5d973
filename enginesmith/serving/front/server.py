"""Runs the front on a port."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn

from enginesmith.engine.runtime import Bundle
from enginesmith.serving.front.app import Front
from enginesmith.serving.front.backend import Backend
from enginesmith.serving.front.release import Release
from enginesmith.serving.launch import EXIT_SECONDS
from enginesmith.serving.ports import LOOPBACK, address, listen

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection
_GRACE_SECONDS = 2 * EXIT_SECONDS  # for a client that has stopped reading or sending


@dataclass(frozen=True)
class Endpoint:
    """A running front."""

    url: str
    """The `base_url` for OpenAI's clients. It ends in /v1."""
    model: str
    """The name that selects the base model."""


@contextmanager
def serve_front(
    bundle: Bundle,
    backend: Backend,
    *,
    host: str = LOOPBACK,
    port: int = 0,
    api_key: str | None = None,
) -> Iterator[Endpoint]:
    """Serve OpenAI's protocol from a thread, for the release that `backend` is running."""
    release = Release(bundle, backend)
    front = Front(release, api_key)
    config = uvicorn.Config(
        front,
        log_config=None,
        access_log=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    with listen(host, port) as listener:
        # Connections inherit this. Without it, a response's body waits 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{address(host, listener.getsockname()[1])}/v1"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Endpoint(url, release.base_model)
        finally:
            server.should_exit = True
            thread.join(EXIT_SECONDS)
            front.break_off()
            thread.join()
