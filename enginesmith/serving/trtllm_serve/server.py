"""trtllm-serve, running on a release."""

import http.client
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from enginesmith.engine.runtime import Bundle
from enginesmith.errors import StageError
from enginesmith.processes import Child, describe_exit
from enginesmith.serving.ports import LOOPBACK, address, listen
from enginesmith.serving.scratch import scratch_folder
from enginesmith.serving.snapshot import snapshot
from enginesmith.serving.trtllm_serve.config import CONFIG_FILE, TOKENIZER_FOLDER
from enginesmith.toolchains.trtllm.environment import activated, probe
from enginesmith.toolchains.trtllm.explanations import advice_for, last_lines

_NO_TELEMETRY = {"TRTLLM_NO_USAGE_STATS": "1"}  # versions before 1.3 refuse the flag for this


@dataclass(frozen=True)
class TrtllmServer:
    """A running trtllm-serve. It listens on loopback, because it authenticates nobody."""

    release: Bundle
    """The files that it serves, as they were when it started."""
    port: int
    child: Child

    @property
    def url(self) -> str:
        return f"http://{address(LOOPBACK, self.port)}/v1"

    def failure(self) -> str | None:
        """Return why the server can no longer answer, if it cannot."""
        if (status := self.child.process.poll()) is not None:
            time.sleep(0.2)  # lets the last lines reach the log
            log = self.child.tail()
            cause = f"{last_lines(log, 1)} {advice_for(log)}"
            return f"trtllm-serve {describe_exit(status)}. {cause}".strip()
        if self.health() == http.HTTPStatus.SERVICE_UNAVAILABLE:
            return "trtllm-serve reports that its executor has failed."
        return None

    def health(self) -> int | None:
        """Return the status of its /health, or None while it is loading or too busy to say."""
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=5)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status
        return None


@contextmanager
def serve_weights(
    release_dir: Path,
    *,
    log: Path | None = None,
    on_line: Callable[[str], None] | None = None,
    timeout_seconds: float = 1800,
) -> Iterator[TrtllmServer]:
    """Start trtllm-serve on a release without an engine, wait for it, and always stop it."""
    deadline = time.monotonic() + timeout_seconds
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        bundle = stack.enter_context(snapshot(release_dir, scratch / "release"))
        python = probe(bundle.engine.version).python
        with listen(LOOPBACK, None) as free:
            port = free.getsockname()[1]
        # It starts its own ranks. Flags and the file outrank each other differently by version,
        # so every setting is in the file alone.
        command: list[str | Path] = [
            *(python, "-m", "tensorrt_llm.commands.serve", bundle.weights_dir),
            *("--backend", "pytorch", "--host", LOOPBACK, "--port", str(port)),
            *("--tokenizer", bundle.serve_dir / TOKENIZER_FOLDER),
            *("--extra_llm_api_options", bundle.serve_dir / CONFIG_FILE),
        ]
        environment = {**activated(python), **_NO_TELEMETRY}
        log = log or scratch / "trtllm-serve.log"
        child = Child(command, log, env=environment, cwd=scratch, on_line=on_line)
        server = TrtllmServer(bundle, port, stack.enter_context(child))
        while server.health() != http.HTTPStatus.OK:
            if failure := server.failure():
                raise StageError(failure)
            if time.monotonic() > deadline:
                raise StageError(f"trtllm-serve did not start within {timeout_seconds:g} s.")
            time.sleep(0.2)
        yield server
