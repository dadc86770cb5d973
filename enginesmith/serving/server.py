"""Triton, running on a release."""

import http.client
import json
import math
import re
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith.engine.runtime import Bundle
from enginesmith.errors import InputError, StageError
from enginesmith.processes import Child, describe_exit
from enginesmith.registry.manifest import TRITON_FOLDER, TRITON_TEMPLATE_FOLDER
from enginesmith.serving.launch import EXIT_SECONDS, plan_launch
from enginesmith.serving.paths import render_repository
from enginesmith.serving.ports import LOOPBACK, address, reached_at, triton_ports
from enginesmith.serving.scratch import scratch_folder
from enginesmith.serving.snapshot import snapshot

_PYTHON_MODEL = "triton_python_backend_stub"
_GRACE_SECONDS = EXIT_SECONDS + 15


class RequestRefused(StageError):
    """Triton is running, and answered a request with an error."""


@dataclass(frozen=True)
class Server:
    """A running Triton."""

    release: Bundle
    """The files that it serves, as they were when it started."""
    host: str
    http_port: int
    grpc_port: int
    child: Child

    @property
    def url(self) -> str:
        return f"http://{address(self.host, self.http_port)}"

    @property
    def grpc_address(self) -> str:
        return address(self.host, self.grpc_port)

    def generate(
        self, model: str = "ensemble", *, timeout_seconds: float | None = None, **fields: Any
    ) -> dict[str, Any]:
        """POST /v2/models/MODEL/generate. A tensor with one element comes back as a scalar."""
        try:
            status, body = self._request(f"/v2/models/{model}/generate", fields, timeout_seconds)
        except TimeoutError:
            raise StageError("Triton timed out.") from None
        except (OSError, http.client.HTTPException) as error:
            raise StageError(self.failure() or f"Triton did not answer: {error}.") from None
        if status != http.HTTPStatus.OK:
            message = body.get("error", f"Triton answered with status {status}.")
            raise RequestRefused(message.removeprefix(f"in ensemble '{model}', "))
        return body

    def model_config(self, model: str) -> dict[str, Any]:
        """Return the configuration that Triton has loaded for a model."""
        return self._request(f"/v2/models/{model}/config", None, None)[1]

    def failure(self) -> str | None:
        """Why the server can no longer answer."""
        # Triton does not notice, and leaves the model's requests waiting for ever.
        if (status := self.child.dead_helper(_PYTHON_MODEL)) is not None:
            return f"One of Triton's Python models {describe_exit(status)}."
        return self._exit()

    def _exit(self) -> str | None:
        if (status := self.child.process.poll()) is None:
            return None
        time.sleep(0.2)  # lets the last lines reach the log
        log = self.child.tail()
        causes = re.findall(r"failed to load ('.*)", log) or log.splitlines()[-1:]
        return f"Triton {describe_exit(status)}. {' '.join(causes[:1])}".strip()

    def wait_until_answering(self, timeout_seconds: float) -> None:
        """Triton reports ready even when a Python model has crashed, so try an inference."""
        deadline = time.monotonic() + timeout_seconds
        while not self._is_ready():
            if failure := self._exit():
                raise StageError(failure)
            if time.monotonic() > deadline:
                raise StageError(f"Triton did not start within {timeout_seconds:g} s.")
            time.sleep(0.1)
        left = max(1, deadline - time.monotonic())
        try:
            self.generate(prompt_token_ids=[0], max_tokens=1, timeout_seconds=left)
        except RequestRefused as error:
            raise StageError(f"Triton started, but its first inference failed: {error}") from None

    def _is_ready(self) -> bool:
        try:
            return self._request("/v2/health/ready", None, 5)[0] == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False

    def _request(self, path: str, body: Any, timeout: float | None) -> tuple[int, dict[str, Any]]:
        # Not urllib, which would send this to the proxy that the environment names.
        with closing(http.client.HTTPConnection(self.host, self.http_port, timeout)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, json.dumps(body))
                self._wait_for_answer(connection.sock, timeout)
            response = connection.getresponse()
            return response.status, json.loads(response.read() or b"{}")

    def _wait_for_answer(self, connection: socket.socket, timeout: float | None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with selectors.DefaultSelector() as waiting:
            waiting.register(connection, selectors.EVENT_READ)
            while not waiting.select(min(1, deadline - time.monotonic())):
                if failure := self.failure():
                    raise StageError(failure)
                if time.monotonic() >= deadline:
                    raise TimeoutError


@contextmanager
def serve(
    release_dir: Path,
    *,
    repository: Path | None = None,
    host: str = LOOPBACK,
    http_port: int | None = None,
    grpc_port: int | None = None,
    log: Path | None = None,
    on_line: Callable[[str], None] | None = None,
    timeout_seconds: float = 1800,
) -> Iterator[Server]:
    """Start Triton, wait until an inference succeeds, and always stop it. Ports default to free.

    It runs a private copy of the repository, so the release may be read-only, may have moved since
    it was fetched, and is left as it was. A later fetch into the folder does not reach the server.
    """
    own = "" if repository else _repository_folder(release_dir)
    http_port, grpc_port = triton_ports(host, http_port, grpc_port)
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        bundle = stack.enter_context(snapshot(release_dir, scratch / "release"))
        render_repository(repository or bundle.root / own, scratch / "models", bundle.root)
        launch = plan_launch(bundle, scratch / "models", scratch, host, http_port, grpc_port)
        child = Child(
            launch.command,
            log or scratch / "triton.log",
            env={**launch.env, "TMPDIR": str(scratch)},
            cwd=scratch,
            on_line=on_line,
            grace_seconds=_GRACE_SECONDS,
        )
        stack.enter_context(child)
        server = Server(bundle, reached_at(host), http_port, grpc_port, child)
        server.wait_until_answering(timeout_seconds)
        yield server


def _repository_folder(release_dir: Path) -> str:
    for folder in (TRITON_FOLDER, TRITON_TEMPLATE_FOLDER):
        if (release_dir / folder).is_dir():
            return folder
    if not Bundle(release_dir).has_engine:
        raise InputError(f"{release_dir} has no engine for Triton. Run `enginesmith serve` on it.")
    raise InputError(
        f"{release_dir} has no Triton repository. Add triton or openai to the recipe's "
        "validate.runtimes, then build and fetch again."
    )
