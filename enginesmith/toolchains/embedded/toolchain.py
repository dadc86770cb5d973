"""The `torch` toolchain behind the common interface."""

import platform
from typing import Any

from enginesmith.errors import InputError, did_you_mean
from enginesmith.gpus import find_gpu
from enginesmith.machine import (
    CPU_LEVELS,
    Target,
    installed_version,
    local_cpu_levels,
    local_gpus,
)
from enginesmith.mistakes import checking
from enginesmith.toolchains.compiler import compiler_name, find_compiler
from enginesmith.toolchains.embedded.builder import build_engine, torch_build
from enginesmith.toolchains.embedded.planning import plan_engine
from enginesmith.toolchains.interface import (
    BuildJob,
    ConvertJob,
    EnginePlan,
    EngineRequest,
    Toolchain,
)
from enginesmith.toolchains.settings import ToolchainSettings

_INSTALL = "Install enginesmith with its pipeline extra: pip install 'enginesmith[pipeline]'."


class EmbeddedToolchain(Toolchain):
    def __init__(self, settings: ToolchainSettings) -> None:
        version = settings.version or installed_version("torch")
        if not version:
            raise InputError(f"The torch toolchain needs PyTorch. {_INSTALL}")
        levels = local_cpu_levels()
        device = levels[-1] if settings.gpu in (None, "cpu") else str(settings.gpu)
        if device.startswith("cpu"):
            if device not in (known := {*CPU_LEVELS, *levels}):
                raise InputError(f"toolchain: unknown gpu '{device}'.{did_you_mean(device, known)}")
        elif device not in [gpu.name for gpu in local_gpus()]:  # any that is here will do
            with checking("toolchain.gpu: "):
                device = find_gpu(device).name
        self.target = Target(toolchain="torch", version=version.partition("+")[0], gpu=device)

    def plan(self, request: EngineRequest) -> EnginePlan:
        return plan_engine(request, self.target.gpu)

    def measure(self, gpus_needed: int = 1, *, to_build: bool = True) -> dict[str, Any]:
        """Any number of ranks fits: they share what GPUs there are."""
        installed = installed_version("torch")
        if installed != self.target.version:
            raise InputError(
                f"The recipe asks for torch {self.target.version}, but this worker has "
                f"{installed or 'none'}. Install that version, or change toolchain.version."
            )
        measured = {
            "gpu": self.target.gpu,
            "torch": torch_build(),
            "libc": " ".join(platform.libc_ver()),
        }
        if to_build:
            measured["compiler"] = compiler_name(find_compiler())
        if self.target.gpu.startswith("cpu"):
            self._require(local_cpu_levels())
            return measured
        gpus = local_gpus()
        self._require([gpu.name_for(self.target.gpu) for gpu in gpus])
        if measured["torch"].endswith("+cpu"):
            raise InputError(
                f"The recipe asks for {self.target.gpu}, but torch {measured['torch']} has no "
                "CUDA. Install a CUDA build of torch, or remove toolchain.gpu."
            )
        return measured | {"gpu_count": len(gpus), "sm": gpus[0].sm, "driver": gpus[0].driver}

    def convert(self, job: ConvertJob) -> None:
        """Write a weight-only checkpoint. Nothing else comes here: `plan` refuses it."""
        from enginesmith.checkpoint.quantize import quantize_checkpoint

        request = job.request
        assert request.quantization is not None
        bits = 4 if request.quantization.method == "int4_weight_only" else 8
        layout = request.model_dump(include={"dtype", "tp_size", "pp_size"})
        quantize_checkpoint(job.model_dir, job.out, bits=bits, **layout)

    def build(self, job: BuildJob) -> None:
        self.measure()
        build_engine(
            job.checkpoint_dir, job.out, job.plan.flags, self.target, job.scratch, job.fresh
        )

    def _require(self, present: list[str]) -> None:
        if self.target.gpu not in present:
            raise InputError(
                f"The recipe asks for {self.target.gpu}, but this worker has "
                f"{', '.join(dict.fromkeys(present)) or 'no GPU'}. Run it on a worker that has "
                "one, or change toolchain.gpu."
            )
