"""A relay on loopback that makes a local S3 server behave like a distant one."""

import os
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fcntl import F_SETPIPE_SZ, fcntl
from urllib.parse import urlsplit

_PIPE_BYTES = 1 << 20
_BURST_SECONDS = 0.05  # a connection may catch up on this much, so that a late wake-up costs none


@contextmanager
def slow_network(endpoint: str, latency_seconds: float, bytes_per_second: float) -> Iterator[str]:
    """Yield an endpoint where each connection and request waits, and each connection is capped."""
    upstream = urlsplit(endpoint)

    def send_requests(client: socket.socket, server: socket.socket) -> None:
        with suppress(OSError):
            while request := client.recv(1 << 16):
                time.sleep(latency_seconds)
                server.sendall(request)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def send_answers(server: socket.socket, client: socket.socket) -> None:
        # splice copies nothing, so the relay leaves the cores to the commands that are timed.
        source, sink = os.pipe()
        fcntl(sink, F_SETPIPE_SZ, _PIPE_BYTES)
        due = 0.0
        with suppress(OSError):
            while left := os.splice(server.fileno(), sink, _PIPE_BYTES):
                due = max(due, time.monotonic() - _BURST_SECONDS) + left / bytes_per_second
                time.sleep(max(0, due - time.monotonic()))
                while left:
                    left -= os.splice(source, client.fileno(), left)
        os.close(source)
        os.close(sink)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            time.sleep(latency_seconds)
            with socket.create_connection((upstream.hostname, upstream.port)) as server:
                for end in (server, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                ends = (self.request, server)
                threading.Thread(target=send_requests, args=ends, daemon=True).start()
                send_answers(server, self.request)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()
