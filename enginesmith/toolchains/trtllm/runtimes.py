"""TensorRT-LLM's runtimes. Each is a subprocess that appends one JSON line for each answer."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginesmith.engine.info import EngineInfo, Limits
from enginesmith.engine.runtime import Batch, Bundle, Recording, Runtime
from enginesmith.errors import EnginesmithError, InputError
from enginesmith.files import write_json
from enginesmith.model.config import read_model
from enginesmith.processes import run_process
from enginesmith.toolchains.trtllm import native
from enginesmith.toolchains.trtllm.calls import (
    answer_from,
    numbered,
    read_results,
    split_into_calls,
)
from enginesmith.toolchains.trtllm.environment import SCRIPTS, activated, find_python, probe
from enginesmith.toolchains.trtllm.explanations import explain, last_lines
from enginesmith.toolchains.trtllm.launch import mpi_command
from enginesmith.toolchains.trtllm.placeholder import write_placeholder
from enginesmith.toolchains.trtllm.staging import stage_model
from enginesmith.toolchains.trtllm.versions import series_of

Rows = list[list[dict[str, Any]]]


class _Subprocess(Runtime):
    def __init__(self, version: str) -> None:
        self.version = version

    def limits(self, engine: EngineInfo) -> Limits:
        return engine.request_limits()

    @abstractmethod
    def command(self, bundle: Bundle, rows: Rows, workdir: Path) -> list[str]:
        """Write the job into `workdir`. The path for the results is appended to the command."""

    def environment(self) -> dict[str, str | None]:
        return activated(find_python(self.version))

    def details(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        return {}

    def run(
        self, bundle: Bundle, batches: Sequence[Batch], workdir: Path, timeout_seconds: float
    ) -> Recording:
        workdir = workdir.absolute()
        workdir.mkdir(parents=True, exist_ok=True)
        results_file = workdir / f"{self.name}-results.jsonl"
        results_file.unlink(missing_ok=True)
        try:
            command = self.command(bundle, numbered(batches, list(bundle.adapters)), workdir)
            outcome = run_process(
                [*command, results_file],
                workdir / f"{self.name}.log",
                timeout_seconds=timeout_seconds,
                env=self.environment(),
                cwd=workdir,
            )
        except EnginesmithError as error:
            return Recording(runtime=self.name, failure=str(error))
        requests = [request for batch in batches for request in batch]
        results = read_results(results_file)
        by_index = {result["index"]: result for result in results if "index" in result}
        details = self.details(results)
        failure = None
        if outcome.failure:
            failure = explain(f"The {self.name} runtime", outcome)
        elif len(by_index) < len(requests):
            failure = (
                f"The {self.name} runtime answered {len(by_index)} of {len(requests)} requests."
            )
        if failure and (foreign := details.get("foreign_libraries")):
            failure += f" It loaded {', '.join(foreign)}, not the interpreter's own build."
        return Recording(
            runtime=self.name,
            answers=tuple(answer_from(requests[i], by_index[i]) for i in sorted(by_index)),
            failure=failure,
            log=last_lines(outcome.log_tail, 200),
            seconds=next((r["total_seconds"] for r in results if "total_seconds" in r), None),
            details=details,
        )


class CppRunner(_Subprocess):
    """ModelRunnerCpp."""

    name = "cpp"

    def command(self, bundle: Bundle, rows: Rows, workdir: Path) -> list[str]:
        engine, limits = bundle.engine, self.limits(bundle.engine)
        one_pass = self.name == "python"
        job = workdir / f"{self.name}-job.json"
        write_json(
            job,
            {
                "runner": self.name,
                "engine_dir": str(bundle.engine_dir.absolute()),
                "lora_dirs": _peft_dirs(bundle, workdir),
                "max_input_len": limits.max_input_len,
                "attention_windows": engine.window_pattern,
                # ModelRunnerCpp normalizes them over the top k, which makes a greedy one zero.
                "log_probs": self.name == "python" and not engine.max_draft_len,
                "reuse_kv_cache": engine.max_draft_len > 0,  # such an engine asserts without it
                "calls": [
                    call
                    for batch in rows
                    for call in split_into_calls(batch, limits, one_pass=one_pass)
                ],
            },
        )
        script = [find_python(self.version), SCRIPTS / "run_engine.py", job]
        return mpi_command(engine.world_size, script)


class PythonRunner(CppRunner):
    """ModelRunner, which the same script drives."""

    name = "python"

    def doubts(self, engine: EngineInfo) -> list[str]:
        if not (engine.lora and engine.tp_size > 1 and series_of(self.version) >= (1, 1)):
            return []
        verb = "does not" if series_of(self.version) >= (1, 2) else "may not"
        return [
            f"The python runtime, ModelRunner, {verb} split an adapter's weights across ranks in "
            f"TensorRT-LLM {self.version}, and then answers wrongly. Validate and serve with a "
            "C++ runtime: cpp, executor or triton."
        ]

    def limits(self, engine: EngineInfo) -> Limits:
        limits = super().limits(engine)
        prompt = min(limits.max_input_len, engine.limits.max_input_len)
        return limits.model_copy(update={"max_input_len": prompt})


class NativeExecutor(_Subprocess):
    """A C++ program on the Executor API, compiled here against this worker's libraries."""

    name = "executor"

    def why_unavailable(self) -> str | None:
        """Compile the program, which is kept for the run, and return why that failed."""
        try:
            native.compile_program(probe(self.version))
        except EnginesmithError as error:
            return str(error)
        return None

    def command(self, bundle: Bundle, rows: Rows, workdir: Path) -> list[str]:
        program = native.compile_program(probe(self.version))
        job = workdir / "executor-job.txt"
        native.write_job(job, bundle, rows)
        return mpi_command(bundle.engine.world_size, [program, bundle.engine_dir.absolute(), job])

    def environment(self) -> dict[str, str | None]:
        return super().environment() | {"LD_LIBRARY_PATH": native.library_path(probe(self.version))}

    def details(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        loaded = [Path(result["library"]) for result in results if "library" in result]
        return native.describe_libraries(loaded, probe(self.version))


class PytorchBackend(_Subprocess):
    """The LLM class of 1.x, on the original weights. It starts its own ranks."""

    name = "pytorch"
    executes_engine = False
    advisory = True

    def command(self, bundle: Bundle, rows: Rows, workdir: Path) -> list[str]:
        if bundle.model_dir is None:
            raise InputError(
                "The pytorch runtime loads the original Hugging Face weights, so it cannot run "
                "a release alone or a model with merged adapters."
            )
        engine, job = bundle.engine, workdir / "pytorch-job.json"
        staged = workdir / "pytorch-model"
        shutil.rmtree(staged, ignore_errors=True)
        stage_model(bundle.model_dir, staged, read_model(bundle.model_dir))
        write_json(
            job,
            {
                "model_dir": str(staged),
                "log_probs": series_of(self.version) >= (1, 1),  # 1.0 has another format
                "dtype": engine.dtype,
                "tp_size": engine.tp_size,
                "pp_size": engine.pp_size,
                "limits": self.limits(engine).model_dump(),
                "lora": engine.lora and engine.lora.model_dump(),
                "lora_dirs": [str(path.absolute()) for path in bundle.adapters.values()],
                "batches": rows,
            },
        )
        return [str(find_python(self.version)), str(SCRIPTS / "run_pytorch.py"), str(job)]


def _peft_dirs(bundle: Bundle, workdir: Path) -> list[str]:
    """The runners cannot load a LoRA engine without an adapter, even to run the base model."""
    folders = list(bundle.adapters.values())
    if bundle.engine.lora and not folders:
        folders = [write_placeholder(workdir / "placeholder", bundle.engine)]
    return [str(folder.absolute()) for folder in folders]
