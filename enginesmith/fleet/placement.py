"""Which pool runs each step, and what it asks of its worker."""

import math
from typing import Any, Literal

from enginesmith.pipeline.job import Job
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.progress import pending_stages
from enginesmith.settings import load_settings
from enginesmith.toolchains.estimates import Estimate, estimate

CPU_POOL = "cpu"

Step = Literal["prepare", "build", "validate"]
STEP_STAGES: dict[Step, tuple[str, ...]] = {
    "prepare": ("download", "convert", "lora"),
    "build": ("build",),
    "validate": ("validate", "benchmark"),
}

# The stages that a step runs, and the earlier ones whose files it needs on its disk.
_WORK = {
    "prepare": (("download", "convert"), ()),
    "build": (("build",), ("convert",)),
    "validate": (("validate",), ("download", "convert", "build")),
}
_VENDOR_WORK = _WORK | {
    "prepare": (("download",), ()),
    "build": (("convert", "build"), ("download",)),
}
_DISK_MARGIN = 1.2
_RUN_MEMORY_BYTES = 1 << 30
# A pod's deadline counts its image pull too. Were it to come first, the step would be run again.
_START_UP_SECONDS = 1800


def has_work(job: Job, step: Step) -> bool:
    pending = pending_stages(job)
    # Validating here reads the original weights, which this machine may no longer have.
    if step == "prepare" and "validate" in pending and not job.options.use_pools:
        return True
    return bool(pending.intersection(STEP_STAGES[step]))


def pool_for(plan: Plan, step: Step) -> str:
    """A GPU's family names its pool: a100 for A100-80GB, and cpu for a CPU target."""
    if step == "prepare":
        return CPU_POOL
    gpu, pools = plan.target.gpu, load_settings().pools
    family = gpu.partition("-")[0].lower()
    return pools.get(gpu) or pools.get(family) or family


def needs_of(plan: Plan, step: Step) -> Estimate:
    running: list[Estimate] = []
    disk_bytes = 0
    for part in plan.parts:
        estimates = estimate(part.request, part.engine)
        runs, holds = (_VENDOR_WORK if part.converted_by_toolchain else _WORK)[step]
        running += [estimates[stage] for stage in runs]
        disk_bytes += sum(estimates[stage].disk_bytes for stage in {*runs, *holds})
    seconds = sum(needs.timeout_seconds for needs in running)
    if step == "validate":
        recipe = plan.recipe
        seconds += recipe.gate.timeout_seconds * len(plan.runtimes)
        seconds += math.ceil(recipe.benchmark.timeout_seconds) if recipe.benchmark else 0
    on_gpu = step != "prepare" and not plan.target.gpu.startswith("cpu-")
    return Estimate(
        disk_bytes=math.ceil(disk_bytes * _DISK_MARGIN),
        memory_bytes=max(needs.memory_bytes for needs in running) + _RUN_MEMORY_BYTES,
        timeout_seconds=seconds,
        gpus=(plan.ranks if step == "validate" else 1) if on_gpu else 0,
    )


def job_variables(plan: Plan, step: Step) -> dict[str, Any]:
    """A pool's job template turns these into an image and resource requests."""
    needs = needs_of(plan, step)
    return {
        "toolchain": plan.target.toolchain,
        "toolchain_version": plan.target.version,
        "gpu": plan.target.gpu,
        "gpus": needs.gpus,
        "memory_gib": math.ceil(needs.memory_bytes / 2**30),
        "disk_gib": math.ceil(needs.disk_bytes / 2**30),
        "timeout_seconds": math.ceil(needs.timeout_seconds) + _START_UP_SECONDS,
    }
