"""The `triton` runtime: a real server on the release's own repository, asked as a client would."""

import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from enginesmith.engine.info import EngineInfo, Limits
from enginesmith.engine.runtime import Answer, Batch, Bundle, Recording, Request, Runtime
from enginesmith.errors import EnginesmithError
from enginesmith.model.tokens import load_tokens
from enginesmith.serving.server import RequestRefused, Server, serve
from enginesmith.serving.settings import ServingSettings

_LOG_TAIL_CHARACTERS = 16 << 10


class TritonRuntime(Runtime):
    name = "triton"
    takes_text = True
    serves_repository = True
    speculates = True

    def __init__(self, chunked_context: bool = False) -> None:
        self._chunked_context = chunked_context

    def limits(self, engine: EngineInfo) -> Limits:
        return engine.request_limits(self._chunked_context)

    def run(
        self, bundle: Bundle, batches: Sequence[Batch], workdir: Path, timeout_seconds: float
    ) -> Recording:
        deadline, log = time.monotonic() + timeout_seconds, workdir / "triton.log"
        answers: list[Answer] = []
        failure = seconds = None
        try:
            end_ids = set(load_tokens(bundle.tokenizer_dir).end_ids)
            with ExitStack() as stack:
                threads = stack.enter_context(ThreadPoolExecutor(max([1, *map(len, batches)])))
                repository = _template(bundle, stack)
                server = stack.enter_context(
                    serve(
                        bundle.root, repository=repository, log=log, timeout_seconds=timeout_seconds
                    )
                )
                started = time.monotonic()
                for batch in batches:
                    answers.extend(threads.map(partial(_ask, server, end_ids, deadline), batch))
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


def _template(bundle: Bundle, stack: ExitStack) -> Path:
    """The bundle's own, else one with default settings, for an engine that was built by hand."""
    if bundle.triton_template_dir.is_dir():
        return bundle.triton_template_dir
    from enginesmith.serving.repository import write_template

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    write_template(bundle, ServingSettings(), folder)
    return folder


def _ask(server: Server, model_end_ids: set[int], deadline: float, request: Request) -> Answer:
    fields: dict[str, Any] = {"max_tokens": request.max_new_tokens, "return_token_ids": True}
    fields["exclude_input_in_output"] = True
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
        reply = server.generate(model, timeout_seconds=max(0.01, deadline - started), **fields)
    except RequestRefused as error:
        return Answer(id=request.id, finish_reason="error", error=str(error))
    return Answer(
        id=request.id,
        prompt_ids=_ids(reply["input_token_ids"]),
        output_ids=_ids(reply["output_token_ids"]),
        finish_reason="length" if reply["finish_reason"] == "length" else "end",
        text=reply["text_output"],
        seconds=time.monotonic() - started,
        drafted_tokens=reply.get("total_draft_tokens", 0),
        accepted_tokens=reply.get("total_accepted_draft_tokens", 0),
    )


def _ids(value: int | list[int]) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value)
