"""A loopback proxy in front of a test's S3 server, which records requests and spoils some."""

import http.client
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_ERRORS = {
    "busy": (503, "SlowDown"),
    "full": (507, "XMinioStorageFull"),
    "expired": (400, "ExpiredToken"),
    "throttled": (400, "Throttling"),
    "invalid": (400, "InvalidRequest"),
    "denied": (403, "AccessDenied"),
    "precondition": (412, "PreconditionFailed"),
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, len(body)))
        fault = self.server.fault(self)
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            error = f"<Error><Code>{code}</Code><Message>{fault}</Message></Error>".encode()
            if self.path == "/":  # STS
                error = b"<ErrorResponse>" + error + b"</ErrorResponse>"
            return self.answer(status, {"Content-Length": len(error)}, error)
        upstream = http.client.HTTPConnection(self.server.upstream)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        upstream.request(self.command, self.path, body, headers)
        response = upstream.getresponse()
        data = response.read()
        upstream.close()
        headers = {**dict(response.getheaders()), "Content-Length": len(data)}
        headers.pop("Transfer-Encoding", None)
        if fault == "garble":
            data = bytes([data[0] ^ 1]) + data[1:]
        if fault != "lose-answer":
            self.answer(
                response.status, headers, data[: len(data) // 2] if fault == "cut" else data
            )
        if fault in ("cut", "lose-answer"):
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True
        return None

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def handle(self):
        with suppress(OSError):  # some tests kill their client
            super().handle()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class FlakyS3(ThreadingHTTPServer):
    """Set `fault` to a function from a request to an error, cut, garble, lose-answer or None."""

    request_queue_size = 64

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(endpoint).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.heal()

    def heal(self):
        self.fault = lambda request: None

    def spoil(self, fault, method, path_part, times=None):
        left = iter(range(10**9 if times is None else times))
        self.fault = lambda request: (
            fault
            if request.command == method and path_part in request.path and next(left, -1) >= 0
            else None
        )


@contextmanager
def flaky_s3(endpoint):
    with FlakyS3(endpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
