"""Drives gptManagerBenchmark, TensorRT-LLM's own C++ benchmark. It is not in the wheel."""

import csv
import os
import shutil
from dataclasses import asdict
from pathlib import Path

from enginesmith.bench.dataset import Sample
from enginesmith.bench.result import Latency, Measurement
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import StageError
from enginesmith.files import write_json
from enginesmith.processes import run_process
from enginesmith.serving.backend import adapter_bytes
from enginesmith.toolchains.trtllm.environment import find_python
from enginesmith.toolchains.trtllm.explanations import explain, last_lines
from enginesmith.toolchains.trtllm.launch import mpi_command

PROGRAM = "gptManagerBenchmark"
_RELEASE_IMAGE_FOLDER = "/app/tensorrt_llm/benchmarks/cpp"
_LATENCY_COLUMNS = {"mean": "avg", "p50": "p50", "p90": "p90", "p99": "p99"}


def find(version: str) -> Path | None:
    """Beside that version's interpreter first, since the program must be of the same build."""
    folders = [str(find_python(version).parent), *os.get_exec_path(), _RELEASE_IMAGE_FOLDER]
    found = shutil.which(PROGRAM, path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def measure(
    program: Path, bundle: Bundle, samples: list[Sample], timeout_seconds: float
) -> Measurement:
    """The bundle's adapters must be named by their task ids."""
    dataset, results = bundle.root / "dataset.json", bundle.root / "results.csv"
    write_json(dataset, {"metadata": {}, "samples": [asdict(sample) for sample in samples]})
    options = {"dataset": dataset, "output_csv": results, **_options(bundle)}
    command = [str(program), *(f"--{name}={value}" for name, value in options.items())]
    errors: list[str] = []
    outcome = run_process(
        mpi_command(bundle.engine.world_size, command),
        bundle.root / f"{PROGRAM}.log",
        timeout_seconds=timeout_seconds,
        cwd=bundle.root,
        on_line=lambda line: errors.append(line) if "[TensorRT-LLM][ERROR]" in line else None,
    )
    if outcome.failure:
        raise StageError(f"{explain(PROGRAM, outcome)}\n{last_lines(outcome.log_tail, 10)}")
    # It exits normally after failed requests, and those that send the weights are not counted.
    if errors:
        raise StageError(f"{PROGRAM} logged {len(errors)} errors. The first: {errors[0]}")
    return _read_results(results, len(samples))


def _options(bundle: Bundle) -> dict[str, object]:
    engine = bundle.engine
    options: dict[str, object] = {
        "engine_dir": bundle.engine_dir,
        "type": "inflight",
        "eos_id": -1,
        # Otherwise all requests are sent at once, and latency is mostly time in the queue.
        "concurrency": engine.limits.max_batch_size,
    }
    if engine.window_pattern:
        options["max_attention_window"] = ",".join(map(str, engine.window_pattern))
    if engine.max_draft_len:
        options["enable_kv_cache_reuse"] = "true"  # such an engine does not load without it
    if engine.lora:
        # Weights are sent once, before the run, so the host cache must keep every adapter.
        # The device needs those of one batch. Even with none, each must have room for one.
        count = max(1, len(bundle.adapters))
        layers = engine.config["pretrained_config"]["num_hidden_layers"]
        rows = layers * len(engine.lora.modules) * engine.lora.max_rank
        options["lora_host_cache_bytes"] = count * adapter_bytes(engine)
        options["lora_num_device_mod_layers"] = min(count, engine.limits.max_batch_size) * rows
    if bundle.adapters:
        options["lora_dir"] = bundle.root / "adapters"
    return options


def _read_results(path: Path, sent: int) -> Measurement:
    try:
        [row] = csv.DictReader(path.read_text().splitlines())
        answered, failed = int(row["num_samples"]), int(row["num_error_samples"])
        if failed or answered != sent:
            raise StageError(
                f"The benchmark failed: {PROGRAM} answered {answered} of {sent} requests and "
                f"counted {failed} errors."
            )
        seconds = float(row["total_latency(ms)"]) / 1000
        if not seconds > 0:
            raise ValueError(f"a total time of {seconds}")
        latency = {
            name: float(row[f"{column}_sequence_latency(ms)"])
            for name, column in _LATENCY_COLUMNS.items()
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StageError(f"{PROGRAM} left no usable results in {path.name}: {error}") from None
    return Measurement(PROGRAM, seconds, Latency(**latency))
