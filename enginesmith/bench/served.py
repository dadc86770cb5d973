"""A benchmark under load, on a release that is served as `enginesmith serve` would serve it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from enginesmith.bench.dataset import Sample, encode_prompts, make_dataset
from enginesmith.bench.load import Served, measure_levels
from enginesmith.bench.result import BenchResult
from enginesmith.bench.settings import BenchSettings
from enginesmith.engine.info import Limits
from enginesmith.engine.runtime import Bundle
from enginesmith.hashing import key_of
from enginesmith.model.tokens import load_tokens
from enginesmith.serving.front.backend import Backend
from enginesmith.serving.front.server import serve_front
from enginesmith.serving.front.triton import TritonBackend
from enginesmith.serving.runtime import repository_template
from enginesmith.serving.server import serve
from enginesmith.serving.trtllm_serve.backend import TrtllmServeBackend
from enginesmith.serving.trtllm_serve.server import serve_weights

TOOL = "openai endpoint under load"


def measure_served(
    bundle: Bundle, settings: BenchSettings, limits: Limits, task_ids: int, gpu: str, folder: Path
) -> BenchResult:
    """Serve the bundle on loopback and measure every level. Logs and times stay in `folder`."""
    deadline, vocab_size = time.monotonic() + settings.timeout_seconds, bundle.engine.vocab_size
    tokenizer = load_tokens(bundle.tokenizer_dir).tokenizer if settings.prompts else None
    encode = None if tokenizer is None else tokenizer.encode
    prompts = encode_prompts(settings, encode, vocab_size, limits)
    samples = make_dataset(settings, limits, vocab_size, task_ids, prompts)
    with _serving(bundle, folder / "server.log", settings.timeout_seconds) as served:
        levels = measure_levels(served, samples, settings, folder, deadline)
    fastest = max(levels, key=lambda level: level.tokens_per_second)
    return BenchResult(
        tool=TOOL,
        gpu=gpu,
        dataset=_digest(samples[: settings.requests], settings),
        task_ids=task_ids,
        seconds=fastest.output_tokens / fastest.tokens_per_second,
        levels=tuple(levels),
        limits=settings.limits,
        **fastest.model_dump(include=set(BenchResult.model_fields)),
    )


def _digest(samples: list[Sample], settings: BenchSettings) -> str:
    lengths = [[len(each.input_ids), each.output_len, each.task_id >= 0] for each in samples]
    return key_of([lengths, settings.prompts, settings.seed])


@contextmanager
def _serving(bundle: Bundle, log: Path, seconds: float) -> Iterator[Served]:
    with ExitStack() as stack:
        backend: Backend
        if bundle.has_engine:
            template = repository_template(bundle, stack)
            triton = stack.enter_context(
                serve(bundle.root, repository=template, log=log, timeout_seconds=seconds)
            )
            release, backend = triton.release, TritonBackend(triton)
        else:
            own = stack.enter_context(serve_weights(bundle.root, log=log, timeout_seconds=seconds))
            release, backend = own.release, TrtllmServeBackend(own)
        endpoint = stack.enter_context(serve_front(release, backend))
        adapters, vocab_size = list(release.adapters), release.engine.vocab_size
        yield Served(endpoint.url, endpoint.model, adapters, vocab_size, backend.failure)
