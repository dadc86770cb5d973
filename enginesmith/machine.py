"""What an engine is built for, and what this machine is."""

import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from enginesmith.values import Value

ToolchainName = Literal["torch", "tensorrt_llm"]


class Target(Value):
    """Where an engine loads. A channel holds one release per target."""

    toolchain: ToolchainName
    version: str
    gpu: str
    """A GPU name such as A100-80GB or, for `torch` on a CPU, one of CPU_LEVELS."""

    def __str__(self) -> str:
        return f"{self.toolchain} {self.version} on {self.gpu}"


@dataclass(frozen=True)
class GpuKind:
    sm: int
    memory_gib: float


GPUS = {
    "A100-40GB": GpuKind(80, 40),
    "A100-80GB": GpuKind(80, 80),
    "A30": GpuKind(80, 24),
    "A10": GpuKind(86, 22.5),
    "A10G": GpuKind(86, 22.5),
    "A40": GpuKind(86, 45),
    "L4": GpuKind(89, 22.5),
    "L40": GpuKind(89, 45),
    "L40S": GpuKind(89, 45),
    "H100-80GB": GpuKind(90, 79.6),
    "H100-NVL": GpuKind(90, 93.6),
    "H200": GpuKind(90, 140.4),
    "B200": GpuKind(100, 179),
}

# Each level needs its own CPU flags and those of the levels before it.
CPU_LEVELS = {
    "cpu-x86-64": "",
    "cpu-x86-64-v3": "avx2 fma f16c bmi1 bmi2 movbe",
    "cpu-x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


@dataclass(frozen=True)
class Gpu:
    name: str
    reported_name: str
    memory_bytes: int
    sm: int
    driver: str


def gpu_name(reported: str, memory_bytes: int) -> str:
    """Map NVML's name, such as "NVIDIA A100-SXM4-80GB", to a recipe's."""
    words = [word for word in re.split(r"[\s-]+", reported.upper()) if word != "NVIDIA"]
    if "A100" in words:
        return "A100-80GB" if memory_bytes > 60 << 30 else "A100-40GB"
    if "H100" in words:
        return "H100-NVL" if "NVL" in words else "H100-80GB"
    return next((word for word in words if word in GPUS), "-".join(words))


def local_gpus() -> list[Gpu]:
    """The GPUs that NVML reports; none where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        found = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            reported = pynvml.nvmlDeviceGetName(handle)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            driver = pynvml.nvmlSystemGetDriverVersion()
            found.append(
                Gpu(gpu_name(reported, memory), reported, memory, major * 10 + minor, driver)
            )
        return found
    finally:
        pynvml.nvmlShutdown()


def local_cpu_levels() -> list[str]:
    """The instruction sets that this CPU runs, the best last."""
    machine = platform.machine().lower()
    if machine != "x86_64":
        return [f"cpu-{machine}"]
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    levels = []
    for level, needed in CPU_LEVELS.items():
        if not flags.issuperset(needed.split()):
            break
        levels.append(level)
    return levels


def installed_version(distribution: str) -> str | None:
    """Without importing it, and without a local suffix such as +cpu."""
    try:
        return metadata.version(distribution).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
