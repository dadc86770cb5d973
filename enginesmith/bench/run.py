"""One benchmark run, with whichever tool the worker has."""

import logging
import tempfile
from pathlib import Path

from enginesmith.bench.batches import measure_runtime
from enginesmith.bench.dataset import check_benchmark, lay_out_adapters, make_dataset
from enginesmith.bench.result import BenchResult
from enginesmith.bench.settings import BenchSettings
from enginesmith.engine.info import EngineInfo, Limits
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import InputError
from enginesmith.hashing import key_of
from enginesmith.runtimes import load_runtime
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains.interface import Toolchain

log = logging.getLogger(__name__)


def run_benchmark(
    bundle: Bundle,
    toolchain: Toolchain,
    settings: BenchSettings,
    workdir: Path,
    serving: ServingSettings | None = None,
) -> BenchResult:
    """Measure a bundle, or raise StageError if any request fails.

    Inputs and logs stay in a folder under `workdir`. `serving` is what its server was set up with.
    """
    from enginesmith.bench import gpt_manager

    target, timeout = toolchain.target, settings.timeout_seconds
    is_served = settings.under_load or settings.runtime or not target.has_engine
    runtime = load_runtime("openai" if is_served else "cpp", target, serving)
    adapters = list(bundle.adapters.values())
    limits = runtime.limits(bundle.engine)
    check_benchmark(settings, limits, len(adapters))
    task_ids = settings.task_ids
    if task_ids is None:
        task_ids = min(len(adapters), settings.requests)
    folder = _new_folder_in(workdir)
    if settings.under_load:
        from enginesmith.bench.served import measure_served

        return measure_served(bundle, settings, limits, task_ids, target.gpu, folder)
    samples = make_dataset(settings, limits, bundle.engine.vocab_size, task_ids)

    log.info("Benchmarking %d requests over %d task ids", len(samples), task_ids)
    if is_served:  # a server runs the release as it is
        measured = measure_runtime(runtime, bundle, samples, folder, timeout)
    else:
        # The same engine, with task ids for adapter names: both tools read this layout.
        staged = Bundle(folder)
        staged.engine_dir.symlink_to(bundle.engine_dir.resolve())
        lay_out_adapters(adapters, task_ids, folder / "adapters")
        if target.toolchain == "tensorrt_llm" and (program := gpt_manager.find(target.version)):
            measured = gpt_manager.measure(program, staged, samples, timeout)
        else:
            measured = measure_runtime(runtime, staged, samples, folder, timeout)
    output_tokens = sum(sample.output_len for sample in samples)
    return BenchResult(
        tool=measured.tool,
        gpu=target.gpu,
        dataset=key_of([[len(s.input_ids), s.output_len, s.task_id >= 0] for s in samples]),
        requests=len(samples),
        task_ids=task_ids,
        input_tokens=sum(len(sample.input_ids) for sample in samples),
        output_tokens=output_tokens,
        seconds=measured.seconds,
        tokens_per_second=output_tokens / measured.seconds,
        requests_per_second=len(samples) / measured.seconds,
        latency_ms=measured.latency_ms,
    )


def benchmark_limits(
    settings: BenchSettings, engine: EngineInfo, serving: ServingSettings
) -> Limits:
    """Return the limits that a benchmark's requests must fit, for a check before the build."""
    return engine.request_limits(serving.chunked_context) if settings.under_load else engine.limits


def _new_folder_in(workdir: Path) -> Path:
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="bench-", dir=workdir)).absolute()
    except OSError as error:
        raise InputError(f"Cannot write in {workdir}: {error.strerror}. Choose another.") from None
