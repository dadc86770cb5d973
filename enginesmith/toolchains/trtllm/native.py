"""Compiles scripts/executor.cpp on the worker, and writes the job that it reads."""

import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from enginesmith.engine.runtime import Bundle
from enginesmith.errors import InputError, StageError
from enginesmith.hashing import key_of
from enginesmith.processes import run_process
from enginesmith.settings import load_settings
from enginesmith.toolchains.compiler import find_compiler
from enginesmith.toolchains.trtllm.environment import (
    LIBRARIES,
    SCRIPTS,
    Installation,
    library_digest,
)
from enginesmith.toolchains.trtllm.explanations import last_lines

SOURCE = SCRIPTS / "executor.cpp"
_HEADER = "tensorrt_llm/executor/executor.h"
_RELEASE_IMAGE_HEADERS = "/app/tensorrt_llm/include"  # not in NVIDIA's Triton image
# The Executor's constructor takes a path, whose mangled name tells the two C++ ABIs apart.
_NEW_ABI_SYMBOL = b"8ExecutorC1ERKNSt10filesystem7__cxx11"


def compile_command(installed: Installation) -> list[str]:
    """Refuses, naming what to install, where this worker could not compile the program."""
    compiler = find_compiler()
    listed = os.environ.get("CPLUS_INCLUDE_PATH", "").split(os.pathsep)
    candidates = [*filter(None, listed), _RELEASE_IMAGE_HEADERS]
    if not (headers := next((Path(c) for c in candidates if Path(c, _HEADER).exists()), None)):
        raise InputError(
            f"The executor runtime needs {_HEADER}, which no wheel holds. Add cpp/include of "
            f"TensorRT-LLM's v{installed.version} source to CPLUS_INCLUDE_PATH."
        )
    dependencies = [
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
        Path("/usr/local/tensorrt/include"),
    ]
    libs = installed.package_dir / "libs"
    with (
        (libs / LIBRARIES[0]).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        new_abi = library.find(_NEW_ABI_SYMBOL) >= 0
    return [
        *compiler,
        "-std=c++17",
        "-pthread",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(new_abi)}",
        *(f"-I{folder}" for folder in (headers, *dependencies) if folder.is_dir()),
        str(SOURCE),
        f"-L{libs}",
        "-ltensorrt_llm",
        "-lnvinfer_plugin_tensorrt_llm",
        "-Wl,--allow-shlib-undefined",  # CUDA, TensorRT and MPI are found when it starts
    ]


def compile_program(installed: Installation) -> Path:
    """Return the executor program, which is compiled once for each set of libraries."""
    command = compile_command(installed)
    key = key_of([command, SOURCE.read_text(), installed.libraries])
    program = load_settings().tools_dir / "executor" / key[:16] / "executor"
    program.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(program.with_suffix(".lock")):
        if not program.exists():
            partial, log = program.with_suffix(".partial"), program.with_suffix(".log")
            outcome = run_process([*command, "-o", partial], log, timeout_seconds=900)
            if outcome.failure:
                raise StageError(
                    f"The executor program did not compile: {command[0]} {outcome.failure}. It "
                    "needs the headers of CUDA (CUDA_HOME) and of this very TensorRT-LLM.\n"
                    + last_lines(outcome.log_tail, 10)
                )
            partial.replace(program)
    return program


def library_path(installed: Installation) -> str:
    """The worker's own LD_LIBRARY_PATH comes first, as it would for a team's own program."""
    folders = [os.environ.get("LD_LIBRARY_PATH"), installed.package_dir / "libs"]
    return os.pathsep.join(str(folder) for folder in (*folders, *installed.library_dirs) if folder)


def describe_libraries(loaded: Iterable[Path], installed: Installation) -> dict[str, Any]:
    libraries = {}
    for path in loaded:
        is_own = path == (installed.package_dir / "libs" / path.name).resolve()
        known = installed.libraries.get(path.name) if is_own else None
        libraries[path.name] = {"path": str(path), "sha256": known or library_digest(path)}
    foreign = [
        library["path"]
        for name, library in libraries.items()
        if installed.libraries.get(name, library["sha256"]) != library["sha256"]
    ]
    return {"libraries": libraries, "foreign_libraries": foreign}


def write_job(path: Path, bundle: Bundle, batches: list[list[dict[str, Any]]]) -> None:
    """Numbers and words between spaces, in the order that `readJob` reads them."""
    from enginesmith.lora.packed import read_packed  # `doctor` loads this module without NumPy

    engine = bundle.engine
    layers = engine.config["pretrained_config"]["num_hidden_layers"]
    rank = engine.lora.max_rank if engine.lora else 0
    modules = len(engine.lora.modules) if engine.lora else 0
    # Room for every adapter at once, since their weights are sent only once.
    slots = max(1, len(bundle.adapters)) * layers * modules * rank
    lines: list[list[Any]] = [[len(engine.window_pattern), *engine.window_pattern]]
    speculates = engine.max_draft_len > 0  # which needs KV cache reuse, and gives no log-probs
    lines.append([int(speculates), int(not speculates), slots, rank])
    lines.append([len(bundle.adapters)])
    for number, folder in enumerate(bundle.adapters.values()):
        packed = read_packed(folder)
        weights, config = packed.weights, packed.config
        weights.tofile(path.with_name(f"adapter-{number}.bin"))
        lines.append([f"adapter-{number}.bin", weights.dtype.name, *weights.shape, *config.ravel()])
    lines.append([len(batches)])
    for batch in batches:
        lines.append([len(batch)])
        for row in batch:
            stop_ids, prompt = row["stop_ids"], row["prompt_ids"]
            head = [row[field] for field in ("index", "adapter", "max_new_tokens", "end_id")]
            lines.append([*head, len(stop_ids), *stop_ids, len(prompt), *prompt])
    path.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
