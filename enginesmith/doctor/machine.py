"""Examines this machine: its hardware, both toolchains, Triton and the store."""

import os
import shlex
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from enginesmith import serving
from enginesmith.doctor.results import CheckResult, attempt, missing
from enginesmith.errors import InputError
from enginesmith.machine import Gpu, ToolchainName, installed_version, local_cpu_levels, local_gpus
from enginesmith.registry.reader import Reader
from enginesmith.settings import load_settings
from enginesmith.store.disk import show_size
from enginesmith.store.locations import open_backend
from enginesmith.toolchains.compiler import find_compiler
from enginesmith.toolchains.embedded.builder import torch_build
from enginesmith.toolchains.trtllm.command import table_differences
from enginesmith.toolchains.trtllm.environment import known_pythons, probe
from enginesmith.toolchains.trtllm.launch import mpi_prefix
from enginesmith.toolchains.trtllm.native import compile_command
from enginesmith.toolchains.trtllm.versions import builds_engines, series_of, supported_version


def examine_machine(store: str | None = None) -> list[CheckResult]:
    """Return what this machine has and lacks for both toolchains, Triton and the store."""
    settings, gpus = load_settings(), local_gpus()
    return [
        CheckResult(subject="CPU", status="ok", detail=local_cpu_levels()[-1]),
        CheckResult(subject="GPU", status="ok", detail=_describe_gpus(gpus))
        if gpus
        else missing("GPU", "NVML reports none. tensorrt_llm needs one; torch does not."),
        attempt("work area", lambda: _describe_folder(settings.home)),
        attempt("store", lambda: _describe_store(store or settings.store_location)),
        attempt("pipeline", lambda: f"plan and build, with Prefect {require('prefect')}"),
        attempt("torch", lambda: require("torch") and f"{torch_build()}; runtimes python, cpp"),
        attempt("torch: compiler", lambda: shlex.join(find_compiler())),
        check_triton("torch: triton", "torch"),
        *_tensorrt_llm(),
    ]


def require(package: str) -> str:
    if version := installed_version(package):
        return version
    raise InputError(f"{package} is not installed. Run: pip install 'enginesmith[pipeline]'")


def check_triton(subject: str, toolchain: ToolchainName) -> CheckResult:
    if reason := serving.why_unavailable(toolchain):
        return missing(subject, reason)
    return CheckResult(subject=subject, status="ok", detail="can validate and serve")


def _tensorrt_llm() -> Iterator[CheckResult]:
    if not (versions := known_pythons()):
        yield missing(
            "tensorrt_llm",
            "Recipes for it can be planned here but not built. On a GPU worker, set "
            'ENGINESMITH_TRTLLM_PYTHONS=\'{"1.2.1": "/path/to/bin/python"}\'.',
        )
        return
    for version in versions:
        yield from _one_version(version)
    yield attempt("tensorrt_llm: mpirun", lambda: mpi_prefix()[0])
    yield check_triton("tensorrt_llm: triton", "tensorrt_llm")


def _one_version(version: str) -> Iterator[CheckResult]:
    subject = f"tensorrt_llm {version}"
    try:
        installed = probe(supported_version(version) if builds_engines(version) else version)
    except InputError as error:
        yield missing(subject, error)
        return
    if not builds_engines(version):
        detail = f"{installed.python}; {_describe_gpus(installed.gpus)}; only `backend: pytorch`"
        yield CheckResult(subject=subject, status="ok", detail=detail)
        return
    runtimes = "python, cpp" + (", pytorch" if series_of(version) >= (1, 0) else "")
    yield CheckResult(
        subject=subject,
        status="ok",
        detail=f"{installed.python}; TensorRT {installed.tensorrt}, CUDA {installed.cuda}; "
        f"{_describe_gpus(installed.gpus)}; runtimes {runtimes}",
    )
    if differences := table_differences(installed):
        detail = f"Its trtllm-build differs from the flag table: {'; '.join(differences)}."
        yield CheckResult(subject=f"{subject}: flags", status="note", detail=detail)
    found = "{} and TensorRT-LLM's headers are here; CUDA's are also needed"
    yield attempt(f"{subject}: executor", lambda: found.format(compile_command(installed)[0]))


def _describe_gpus(gpus: Iterable[Gpu]) -> str:
    counts = Counter((gpu.name, gpu.driver) for gpu in gpus)
    return ", ".join(f"{n} x {name} (driver {driver})" for (name, driver), n in counts.items())


def _describe_folder(folder: Path) -> str:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise InputError(f"{existing} is not a writable folder. Set ENGINESMITH_HOME to one.")
    return f"{folder}, {show_size(shutil.disk_usage(existing).free)} free"


def _describe_store(location: str) -> str:
    backend = open_backend(location)
    published, damaged = Reader(backend).catalogs()
    if damaged:
        raise InputError(" ".join(damaged.values()))
    return f"{backend.location}; names published: {len(published)}"
