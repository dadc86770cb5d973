"""TensorRT-LLM behind the toolchain interface."""

from contextlib import suppress
from typing import Any, Literal

from enginesmith.engine.info import Limits
from enginesmith.errors import InputError
from enginesmith.gpus import GpuKind, find_gpu
from enginesmith.machine import Target
from enginesmith.mistakes import all_mistakes, checking, mistake
from enginesmith.model.config import check_layout
from enginesmith.toolchains.interface import (
    BuildJob,
    ConvertJob,
    EnginePlan,
    EngineRequest,
    Toolchain,
)
from enginesmith.toolchains.settings import ToolchainSettings
from enginesmith.toolchains.trtllm.architectures import check_architecture, window_notes
from enginesmith.toolchains.trtllm.builder import build_engine
from enginesmith.toolchains.trtllm.checks import check
from enginesmith.toolchains.trtllm.command import build_command
from enginesmith.toolchains.trtllm.conversion import convert_model
from enginesmith.toolchains.trtllm.defects import lora_warnings
from enginesmith.toolchains.trtllm.environment import Installation, probe
from enginesmith.toolchains.trtllm.launch import mpi_prefix
from enginesmith.toolchains.trtllm.resolution import resolve
from enginesmith.toolchains.trtllm.versions import series_of, supported_version

_UNDECLARED = "any GPU"
"""Enough to run an engine that already exists, but not to plan one."""


class TrtllmWorker(Toolchain):
    """What both of TensorRT-LLM's backends ask of a worker: one version, and one kind of GPU."""

    def __init__(
        self, version: str, gpu: str | None, backend: Literal["pytorch"] | None = None
    ) -> None:
        gpu = gpu or _UNDECLARED
        with suppress(InputError):  # `plan` reports it, together with the other mistakes
            gpu = find_gpu(gpu).name
        self.target = Target(toolchain="tensorrt_llm", version=version, gpu=gpu, backend=backend)

    def measure(self, gpus_needed: int = 1, *, to_build: bool = True) -> dict[str, Any]:
        installed = self._installation(gpus_needed)
        if gpus_needed > 1:
            mpi_prefix()
        gpu = installed.gpus[0]
        return {
            "gpu": gpu.name,
            "gpu_model": gpu.reported_name,
            "gpu_count": len(installed.gpus),
            "sm": gpu.sm,
            "driver": installed.driver,
            "cuda": installed.cuda,
            "tensorrt": installed.tensorrt,
            "tensorrt_llm": installed.version,
            "libraries": installed.libraries,
        }

    def _gpu(self) -> GpuKind | None:
        if self.target.gpu == _UNDECLARED:
            mistake("toolchain: tensorrt_llm needs a `gpu`, such as A100-80GB. Add it.")
            return None
        with checking("toolchain.gpu: "):
            return find_gpu(self.target.gpu)
        return None

    def _installation(self, gpus_needed: int, may_use: int = 1) -> Installation:
        installed = probe(self.target.version)
        if len(installed.gpus) < gpus_needed:
            raise InputError(
                f"The engine's {gpus_needed} ranks need one GPU each, and this worker has "
                f"{len(installed.gpus)}. Use a worker with more, or lower tp_size or pp_size."
            )
        for gpu in installed.gpus[: max(gpus_needed, may_use)]:
            if self.target.gpu != _UNDECLARED and not gpu.matches(self.target.gpu):
                raise InputError(
                    f"The recipe builds for the {self.target.gpu}, but this worker has the "
                    f"{gpu.name} ({gpu.reported_name}). An engine is tied to the GPU that built "
                    "it. Use another worker, or change the recipe's toolchain.gpu."
                )
        return installed


class TrtllmToolchain(TrtllmWorker):
    """Builds engines with trtllm-build."""

    def __init__(self, settings: ToolchainSettings) -> None:
        super().__init__(supported_version(settings.version), settings.gpu)
        self._series = series_of(self.target.version)

    def plan(self, request: EngineRequest) -> EnginePlan:
        with all_mistakes():
            gpu, warnings = self._gpu(), []
            with checking():
                check_layout(request.model, request.tp_size, request.pp_size)
            resolution = resolve(request, self._series)
            reserved = resolution.given.get("lora_target_modules", ())
            warnings += resolution.notes
            with checking():
                warnings += check_architecture(request, self._series)
            warnings += window_notes(request.model, resolution.flags["max_seq_len"])
            warnings += lora_warnings(request, reserved, self._series)
            warnings += check(request, resolution, self._series, gpu)
        return EnginePlan(
            flags=resolution.flags,
            limits=Limits.model_validate(resolution.flags),
            command=build_command(resolution, self._series, request.dtype),
            warnings=tuple(warnings),
        )

    def convert(self, job: ConvertJob) -> None:
        convert_model(job, self._installation(1).python)

    def build(self, job: BuildJob) -> None:
        ranks = job.request.tp_size * job.request.pp_size
        build_engine(job, self._installation(1, may_use=ranks))
