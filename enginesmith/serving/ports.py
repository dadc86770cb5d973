"""Choosing and opening the ports that a release is served on."""

import socket
from contextlib import ExitStack, suppress

from enginesmith.errors import InputError

LOOPBACK = "127.0.0.1"
_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}


def reached_at(host: str) -> str:
    """Return the address at which this machine reaches a server that listens on `host`."""
    return _WILDCARDS.get(host, host)


def address(host: str, port: int) -> str:
    """Return HOST:PORT as a URL has it, for a client on this machine."""
    host = reached_at(host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int | None) -> socket.socket:
    """Open a listening socket, on any free port if none is given."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port or 0), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {host}, port {port or 'any'}: {reason}. Choose another."
        ) from None


def triton_ports(host: str, http_port: int | None, grpc_port: int | None) -> tuple[int, int]:
    """Return free ports for HTTP and gRPC, or refuse those that were asked for.

    They are checked first: Triton binds only after loading, and another server could answer for it.
    """
    with ExitStack() as held:

        def bind(port: int | None) -> int:
            return int(held.enter_context(listen(host, port)).getsockname()[1])

        first = bind(http_port)
        if grpc_port is None and http_port:  # by convention, the next one
            with suppress(InputError, OverflowError):
                return first, bind(http_port + 1)
        return first, bind(grpc_port)
