"""The runtime `openai` of a release without an engine."""

from contextlib import ExitStack
from pathlib import Path

from enginesmith.engine.runtime import Bundle
from enginesmith.serving.runtime import Connection, ServedRuntime, ask_front, model_end_ids
from enginesmith.serving.trtllm_serve.server import serve_weights


class TrtllmServeRuntime(ServedRuntime):
    """The endpoint of `serve` in front of trtllm-serve, asked with OpenAI's client."""

    name = "openai"

    def _start(self, bundle: Bundle, log: Path, seconds: float, stack: ExitStack) -> Connection:
        from enginesmith.serving.trtllm_serve.backend import TrtllmServeBackend

        server = stack.enter_context(serve_weights(bundle.root, log=log, timeout_seconds=seconds))
        backend = TrtllmServeBackend(server)
        ask = ask_front(
            server.release, backend, model_end_ids(bundle), backend.gives_log_probs, stack
        )
        return ask, server.failure
