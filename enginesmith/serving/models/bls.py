"""The `tensorrt_llm_bls` model: takes requests, also the ensemble's, and sends their answers."""

import json
import threading
from collections.abc import Generator as Stream
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from .generation import Generator
from .protocol import Arrays, RequestError, int32, scalar, split_rows
from .tensors import FINAL, ModelConfig, error_response, read_tensors, release_tensors, response


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._config = ModelConfig(args)
        self._generator = Generator(self._config)
        # A thread for each request in flight, so that the engine can batch them.
        self._threads = ThreadPoolExecutor(self._config.value("max_requests_in_flight"))

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            rows = split_rows(read_tensors(request.inputs()))
            reply = _Reply(request.get_response_sender(), max(1, len(rows)))
            try:
                self._check(request, rows)
            except RequestError as error:
                reply.fail(error)
                continue
            with_text = "text_output" in (request.requested_output_names() or ["text_output"])
            for index, row in enumerate(rows):
                pieces = self._generator.answer(row, with_text)
                self._threads.submit(self._answer, pieces, index if len(rows) > 1 else None, reply)

    def finalize(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        release_tensors()

    def _check(self, request: Any, rows: list[Arrays]) -> None:
        # Triton turns an unknown field into a parameter. Ignoring these would run the base model.
        for name in json.loads(request.parameters() or "{}"):
            if "adapter" in name.lower() or "lora" in name.lower():
                raise RequestError(f"There is no input {name!a}. Name an adapter with 'adapter'.")
        if not rows or "max_tokens" not in rows[0]:
            raise RequestError("Send text_input and max_tokens.")
        several = len(rows) > 1 or scalar(rows[0], "num_return_sequences", 1) > 1
        if not self._config.decoupled and (several or scalar(rows[0], "stream")):
            raise RequestError(
                "This release gives one response to a request, so it cannot stream or take a "
                "batch. Build it with `serving: {streaming: true}`."
            )

    def _answer(
        self, pieces: Stream[Arrays, None, None], index: int | None, reply: "_Reply"
    ) -> None:
        try:
            finished = []
            with closing(pieces):
                # A client may have left while its request was queued.
                for outputs in () if reply.is_abandoned() else pieces:
                    if index is not None:
                        outputs["batch_index"] = int32([[index]])
                    if "finish_reason" in outputs:
                        finished.append(outputs)
                    elif not reply.send(outputs):
                        break
            reply.finish_row(finished)
        except Exception as error:
            reply.fail(error)


class _Reply:
    """The responses to one request, whose rows are answered by different threads."""

    def __init__(self, sender: Any, rows: int) -> None:
        self._sender = sender
        self._open_rows = rows
        self._lock = threading.RLock()

    def is_abandoned(self) -> bool:
        """Whether the request has failed or was cancelled."""
        with self._lock:
            return not self._open_rows or bool(self._sender.is_cancelled())

    def send(self, outputs: Arrays) -> bool:
        """False once nobody is listening."""
        with self._lock:
            if self.is_abandoned():
                return False
            self._sender.send(response(outputs))
            return True

    def finish_row(self, finished: list[Arrays]) -> None:
        with self._lock:
            if not self._open_rows:
                return
            responses = [response(outputs) for outputs in finished]
            self._open_rows -= 1
            last = responses.pop() if responses and not self._open_rows else None
            for each in responses:
                self._sender.send(each)
            if not self._open_rows:
                self._sender.send(last, FINAL)

    def fail(self, error: Exception) -> None:
        with self._lock:
            if self._open_rows:
                self._open_rows = 0
                self._sender.send(error_response(error), FINAL)
