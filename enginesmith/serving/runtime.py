"""The runtimes `triton` and `openai`: the release's own servers, asked as a client would."""

import tempfile
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from enginesmith.engine.info import EngineInfo, Limits
from enginesmith.engine.runtime import Answer, Batch, Bundle, Recording, Request, Runtime
from enginesmith.errors import EnginesmithError, StageError
from enginesmith.machine import ToolchainName
from enginesmith.model.tokens import load_tokens
from enginesmith.serving.front.backend import Backend
from enginesmith.serving.installation import triton_version
from enginesmith.serving.server import RequestRefused, Server, serve
from enginesmith.serving.settings import ServingSettings

Ask = Callable[[Request, float], Answer]
"""Takes a request and the seconds that it may take."""
Connection = tuple[Ask, Callable[[], str | None]]
"""How to ask a running server, and how to learn that it has failed."""

_LOG_TAIL_CHARACTERS = 16 << 10


class ServedRuntime(Runtime):
    """A server on the release's own files. It gets all the requests of a batch at once."""

    takes_text = True

    def __init__(self, chunked_context: bool = False, toolchain: ToolchainName = "torch") -> None:
        self._chunked_context, self._toolchain = chunked_context, toolchain

    def limits(self, engine: EngineInfo) -> Limits:
        return engine.request_limits(self._chunked_context)

    def run(
        self, bundle: Bundle, batches: Sequence[Batch], workdir: Path, timeout_seconds: float
    ) -> Recording:
        deadline, log = time.monotonic() + timeout_seconds, workdir / f"{self.name}.log"
        answers: list[Answer] = []
        failure = seconds = None
        try:
            with ExitStack() as stack:
                threads = stack.enter_context(ThreadPoolExecutor(max([1, *map(len, batches)])))
                ask, why_failed = self._start(bundle, log, timeout_seconds, stack)
                started = time.monotonic()
                for batch in batches:
                    left = max(0.01, deadline - time.monotonic())
                    asked = [threads.submit(ask, request, left) for request in batch]
                    answers.extend(_answer(future, why_failed) for future in asked)
                seconds = time.monotonic() - started
        except EnginesmithError as error:
            failure = str(error)
        text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
        return Recording(
            runtime=self.name,
            answers=tuple(answers),
            failure=failure,
            log=text[-_LOG_TAIL_CHARACTERS:],
            seconds=seconds,
        )

    @abstractmethod
    def _start(self, bundle: Bundle, log: Path, seconds: float, stack: ExitStack) -> Connection:
        """Start the server within `seconds`. It runs until `stack` closes."""


class TritonRuntime(ServedRuntime):
    """Triton on the release's repository, asked on its own HTTP routes."""

    name = "triton"
    serves_repository = True
    speculates = True

    def installed_version(self) -> str:
        return triton_version(self._toolchain)

    def _start(self, bundle: Bundle, log: Path, seconds: float, stack: ExitStack) -> Connection:
        end_ids, repository = model_end_ids(bundle), repository_template(bundle, stack)
        server = stack.enter_context(
            serve(bundle.root, repository=repository, log=log, timeout_seconds=seconds)
        )
        log_probs = _gives_log_probs(server, seconds)
        return self._connect(server, end_ids, log_probs, stack), server.failure

    def _connect(self, server: Server, end_ids: set[int], log_probs: bool, _: ExitStack) -> Ask:
        return partial(_ask, server, end_ids, log_probs)


class OpenAIRuntime(TritonRuntime):
    """The endpoint of `serve --openai-port`, asked with OpenAI's client. Chat goes as messages."""

    name = "openai"
    speculates = False

    def _connect(self, server: Server, end_ids: set[int], log_probs: bool, stack: ExitStack) -> Ask:
        from enginesmith.serving.front.triton import TritonBackend

        return ask_front(server.release, TritonBackend(server), end_ids, log_probs, stack)


def ask_front(
    release: Bundle, backend: Backend, end_ids: set[int], log_probs: bool, stack: ExitStack
) -> Ask:
    """Run the OpenAI front on a backend until `stack` closes, and return how to ask it."""
    from enginesmith.engine.openai_client import OpenAIClient
    from enginesmith.serving.front.server import serve_front

    endpoint = stack.enter_context(serve_front(release, backend))
    client = OpenAIClient(endpoint.url, endpoint.model, end_ids, use_proxy=False)
    return partial(stack.enter_context(closing(client)).ask, log_probs=log_probs)


def model_end_ids(bundle: Bundle) -> set[int]:
    """Return the original model's end ids, at which a server must stop without being told."""
    return set(load_tokens(bundle.model_dir or bundle.tokenizer_dir).end_ids)


def repository_template(bundle: Bundle, stack: ExitStack) -> Path:
    """Return the bundle's Triton template or, if it has none, one with default settings."""
    if bundle.triton_template_dir.is_dir():
        return bundle.triton_template_dir
    from enginesmith.serving.repository import write_template

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    write_template(bundle, ServingSettings(), folder)
    return folder


def _gives_log_probs(server: Server, timeout_seconds: float) -> bool:
    """The torch toolchain's first repositories refuse a request for them."""
    fields: dict[str, Any] = {"prompt_token_ids": [0], "max_tokens": 1, "end_id": -1}
    try:
        reply = server.generate(return_log_probs=True, timeout_seconds=timeout_seconds, **fields)
    except RequestRefused:
        return False
    return "output_log_probs" in reply


def _answer(future: Future[Answer], why_failed: Callable[[], str | None]) -> Answer:
    """Wait for an answer, but not on a server that can no longer give one."""
    while not wait([future], timeout=1).done:
        if failure := why_failed():
            raise StageError(failure)
    return future.result()


def _ask(
    server: Server, model_end_ids: set[int], log_probs: bool, request: Request, seconds: float
) -> Answer:
    fields: dict[str, Any] = {"max_tokens": request.max_new_tokens, "return_token_ids": True}
    fields["exclude_input_in_output"] = True
    if log_probs and not request.speculate:  # asking for them switches speculation off
        fields["return_log_probs"] = True
    if request.text is None:
        fields["prompt_token_ids"] = request.prompt_ids
    else:
        fields["text_input"] = request.text
    # The model's own end ids are left unsaid, so that the repository's are what is tested.
    if set(request.end_ids) != model_end_ids:
        fields |= {"end_ids": request.end_ids} if request.end_ids else {"end_id": -1}
    if request.adapter:
        fields["adapter"] = request.adapter
    model = "tensorrt_llm_bls" if request.speculate else "ensemble"
    started = time.monotonic()
    try:
        reply = server.generate(model, timeout_seconds=seconds, **fields)
    except RequestRefused as error:
        return Answer(id=request.id, finish_reason="error", error=str(error))
    ids = _elements(reply["output_token_ids"])
    values = _elements(reply.get("output_log_probs", []))[: len(ids)]
    return Answer(
        id=request.id,
        prompt_ids=_elements(reply["input_token_ids"]),
        output_ids=ids,
        log_probs=values if len(values) == len(ids) else (),
        finish_reason="length" if reply["finish_reason"] == "length" else "end",
        text=reply["text_output"],
        seconds=time.monotonic() - started,
        drafted_tokens=reply.get("total_draft_tokens", 0),
        accepted_tokens=reply.get("total_accepted_draft_tokens", 0),
    )


def _elements(tensor: Any) -> tuple[Any, ...]:
    """Triton's JSON has a scalar for a tensor of one element."""
    return tuple(tensor) if isinstance(tensor, list) else (tensor,)
