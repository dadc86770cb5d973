"""The `python` and `cpp` runtimes: the same ranks, with eager or with compiled blocks."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from enginesmith.engine.runtime import Answer, Batch, Bundle, Recording, Request, Runtime
from enginesmith.errors import EnginesmithError, InputError
from enginesmith.lora.packed import read_packed
from enginesmith.toolchains.embedded.session import Completion, EngineSession, Generation

_LOG_CHARACTERS = 16_000


class EmbeddedRuntime(Runtime):
    def __init__(self, name: str, compiled: bool) -> None:
        self.name, self.executes_engine = name, compiled

    def installed_version(self) -> str:
        return version("torch")

    def run(
        self, bundle: Bundle, batches: Sequence[Batch], workdir: Path, timeout_seconds: float
    ) -> Recording:
        log = workdir / f"{self.name}.log"
        answers: list[Answer] = []
        failure, seconds, details = None, None, {}
        try:
            with EngineSession(
                bundle.engine_dir,
                log,
                compiled=self.executes_engine,
                timeout_seconds=timeout_seconds,
            ) as session:
                details = session.details
                names = sorted({r.adapter for batch in batches for r in batch if r.adapter})
                refused = _load_adapters(session, bundle, names)
                started = time.perf_counter()
                for batch in batches:
                    completions = session.generate([_generation(r, names) for r in batch])
                    for request, completion in zip(batch, completions, strict=True):
                        answers.append(_answer(request, completion, refused.get(request.adapter)))
                seconds = time.perf_counter() - started
        except EnginesmithError as error:
            failure = str(error)
        return Recording(
            runtime=self.name,
            answers=tuple(answers),
            failure=failure,
            log=log.read_text(errors="replace")[-_LOG_CHARACTERS:] if log.exists() else "",
            seconds=seconds,
            details=details,
        )


def _load_adapters(
    session: EngineSession, bundle: Bundle, names: list[str]
) -> dict[str | None, str]:
    """Task ids are places in `names`. Returns why any was refused; the other requests still run."""
    refused: dict[str | None, str] = {}
    for task_id, name in enumerate(names):
        if name in bundle.adapters:
            try:
                packed = read_packed(bundle.adapters[name])
                session.load_adapter(task_id, packed.weights, packed.config)
            except InputError as error:
                refused[name] = str(error)
    return refused


def _generation(request: Request, names: list[str]) -> Generation:
    task_id = names.index(request.adapter) if request.adapter else None
    return Generation(request.prompt_ids, request.max_new_tokens, request.end_ids, task_id)


def _answer(request: Request, completion: Completion, refusal: str | None) -> Answer:
    assert completion.finish_reason != "stop"  # requests carry no stop sequences
    return Answer(
        id=request.id,
        prompt_ids=request.prompt_ids,
        output_ids=completion.output_ids,
        log_probs=completion.log_probs,
        finish_reason=completion.finish_reason,
        error=refusal or completion.error,
        seconds=completion.seconds,
    )
