"""Compares this machine with the one that built a fetched release."""

from collections.abc import Iterator
from pathlib import Path

from enginesmith.doctor.machine import check_triton, require
from enginesmith.doctor.results import CheckResult, attempt, missing
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import InputError
from enginesmith.machine import installed_version, local_cpu_levels, local_gpus
from enginesmith.registry.manifest import TRITON_FOLDER, Manifest, read_fetched
from enginesmith.toolchains.embedded.builder import torch_build
from enginesmith.toolchains.trtllm.environment import probe
from enginesmith.toolchains.trtllm.launch import mpi_prefix


def examine_release(dest: Path) -> list[CheckResult]:
    """Return how this machine compares with the one that built a fetched release."""
    manifest = read_fetched(dest)
    toolchain = manifest.target.toolchain
    if toolchain == "torch":
        findings = list(_torch(manifest))
    else:
        findings = list(_tensorrt_llm(manifest, Bundle(dest).engine.world_size))
    if (dest / TRITON_FOLDER).is_dir():
        triton = check_triton("triton", toolchain)
        # The engine can still be loaded by other runtimes.
        findings.append(triton.model_copy(update={"status": "note"} if triton.is_problem else {}))
    return findings


def _compare(subject: str, built: object, here: object, *, binding: bool = True) -> CheckResult:
    if built == here:
        return CheckResult(subject=subject, status="ok", detail=str(here))
    detail = f"the release has {built or 'no record of it'}, and this machine has {here or 'none'}"
    status = "mismatch" if binding and built else "note"
    return CheckResult.model_validate({"subject": subject, "status": status, "detail": detail})


def _device(wanted: str, present: list[str]) -> CheckResult:
    return _compare("device", wanted, wanted if wanted in present else ", ".join(present[-1:]))


def _torch(manifest: Manifest) -> Iterator[CheckResult]:
    target = manifest.target
    on_cpu = target.gpu.startswith("cpu")
    gpus = [gpu.name_for(target.gpu) for gpu in local_gpus()]
    yield _device(target.gpu, local_cpu_levels() if on_cpu else gpus)
    if not installed_version("torch"):
        yield attempt(f"torch {target.version}", lambda: require("torch"))
    elif on_cpu:
        yield _compare("torch", target.version, installed_version("torch"))
    else:  # compiled CUDA code is also tied to the build's CUDA, such as +cu130
        yield _compare("torch", manifest.environment.get("torch"), torch_build())


def _tensorrt_llm(manifest: Manifest, ranks: int) -> Iterator[CheckResult]:
    target, built = manifest.target, manifest.environment
    try:
        installed = probe(target.version)
    except InputError as error:
        yield _device(target.gpu, [gpu.name_for(target.gpu) for gpu in local_gpus()])
        yield missing(f"tensorrt_llm {target.version}", error)
        return
    used = [gpu.name_for(target.gpu) for gpu in installed.gpus[:ranks]]
    yield _compare("device", target.gpu, ", ".join(dict.fromkeys(used)))
    yield _compare("GPUs for its ranks", ranks, len(used))
    yield _compare("tensorrt_llm", target.version, installed.version)
    if target.has_engine:
        yield _compare("TensorRT", built.get("tensorrt"), installed.tensorrt)
        for name, digest in installed.libraries.items():
            yield _compare(name, built.get("libraries", {}).get(name), digest)
    yield _compare("CUDA", built.get("cuda"), installed.cuda, binding=False)
    yield _compare("driver", built.get("driver"), installed.driver, binding=False)
    if ranks > 1:
        yield attempt("mpirun", lambda: mpi_prefix()[0])
