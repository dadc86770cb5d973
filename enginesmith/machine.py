"""What an engine is built for, and what this machine is."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import SerializationInfo, model_serializer, model_validator

from enginesmith.gpus import GIB, GPUS, gpu_name, is_target
from enginesmith.values import STORED, Value

ToolchainName = Literal["torch", "tensorrt_llm"]
BackendName = Literal["tensorrt", "pytorch"]

_PYTORCH_MARK = " (pytorch backend)"


class Target(Value):
    """Where a release loads. A channel holds one release per target."""

    toolchain: ToolchainName
    version: str
    gpu: str
    """A GPU name such as A100-80GB or, for `torch` on a CPU, one of CPU_LEVELS."""
    backend: Literal["pytorch"] | None = None
    """Set where TensorRT-LLM runs the original weights, and the release has no engine."""

    @property
    def has_engine(self) -> bool:
        return self.backend is None

    def has_backend(self, backend: BackendName | None) -> bool:
        """Return whether it has the backend that a person asked for, if they asked for one."""
        return backend is None or (backend == "tensorrt") == self.has_engine

    def __str__(self) -> str:
        return f"{self.toolchain} {self.version} on {self.gpu}{_PYTORCH_MARK * bool(self.backend)}"

    @model_serializer(mode="wrap")
    def _dump(self, dump: Any, info: SerializationInfo) -> Any:
        """Leave an engine's backend out, because keys hold these fields.

        The first version of enginesmith drops unknown fields when it rewrites a catalog. So the
        store also has the backend in `gpu`, where that version keeps it and matches no machine.
        """
        fields = dump(self)
        if self.has_engine:
            fields.pop("backend", None)
        elif info.context == STORED:
            fields["gpu"] += _PYTORCH_MARK
        return fields

    @model_validator(mode="before")
    @classmethod
    def _read_stored(cls, data: Any) -> Any:
        if isinstance(data, dict) and str(data.get("gpu")).endswith(_PYTORCH_MARK):
            return data | {
                "gpu": str(data["gpu"]).removesuffix(_PYTORCH_MARK),
                "backend": "pytorch",
            }
        return data


# Each level needs its own CPU flags and those of the levels before it.
CPU_LEVELS = {
    "cpu-x86-64": "",
    "cpu-x86-64-v3": "avx2 fma f16c bmi1 bmi2 movbe",
    "cpu-x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


@dataclass(frozen=True)
class Gpu:
    """A GPU in a machine, or a MIG slice of one."""

    name: str
    """As a recipe names it."""
    reported_name: str
    memory_bytes: int
    sm: int
    driver: str

    def matches(self, target: str) -> bool:
        """Whether it is the GPU that a target names or describes."""
        return is_target(target, self.name, self.sm, self.memory_bytes)

    def name_for(self, target: str) -> str:
        """The target's own name where this GPU matches it, so that the two compare as equal."""
        return target if self.matches(target) else self.name


def local_gpus() -> list[Gpu]:
    """The GPUs that NVML reports and lets this process read; none where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    found = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # a container may be denied some of the GPUs
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
                found += [_read_gpu(each, major * 10 + minor) for each in _usable_parts(device)]
    finally:
        pynvml.nvmlShutdown()
    return found


def _usable_parts(device: Any) -> Iterator[Any]:
    """The device itself or, in MIG mode, its slices: CUDA then runs only on those."""
    import pynvml

    try:
        is_sliced = pynvml.nvmlDeviceGetMigMode(device)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError:  # most GPUs have no MIG
        is_sliced = False
    if not is_sliced:
        yield device
        return
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)):
        with suppress(pynvml.NVMLError):  # that place holds no slice
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index)


def _read_gpu(device: Any, sm: int) -> Gpu:
    import pynvml

    reported = pynvml.nvmlDeviceGetName(device)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device).total
    except pynvml.NVMLError:  # a GPU that shares the CPU's memory reports none
        known = GPUS.get(gpu_name(reported, 0))
        memory = int(known.memory_gib * GIB) if known else 0
    driver = pynvml.nvmlSystemGetDriverVersion()
    return Gpu(gpu_name(reported, memory), reported, memory, sm, driver)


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


def free_memory_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the host memory that is free for more processes, within a container's limit."""
    import psutil

    free: int = psutil.virtual_memory().available
    limits = (cgroup / "memory.max", cgroup / "memory" / "memory.limit_in_bytes")
    texts = [path.read_text().strip() for path in limits if path.exists()]
    return min([free, *(int(text) for text in texts if text.isdigit())])


def usable_cores() -> int:
    """Return how many cores this process may use. macOS and Windows tell only the total."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
