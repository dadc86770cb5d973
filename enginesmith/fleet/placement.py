"""Which pool runs each step, and what it asks of its worker."""

import math
from typing import Any

from enginesmith.fleet.connection import surviving_outages
from enginesmith.pipeline.chain import stages_of
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.stage import Step, in_sequence
from enginesmith.settings import load_settings
from enginesmith.toolchains.estimates import Estimate

CPU_POOL = "cpu"

_DISK_MARGIN = 1.2
_RUN_MEMORY_BYTES = 1 << 30
# A pod's deadline counts its image pull too. Were it to come first, the step would be run again.
_START_UP_SECONDS = 1800


def pool_for(plan: Plan, step: Step) -> str:
    """Return a step's pool. A GPU's family names it: a100 for A100-80GB, cpu for a CPU."""
    if step == "prepare":
        return CPU_POOL
    gpu, pools = plan.target.gpu, load_settings().pools
    family = gpu.partition("-")[0].lower()
    return pools.get(gpu) or pools.get(family) or family


def runs_elsewhere(plan: Plan, step: Step) -> bool:
    """Return whether a step gets a flow run of its own, rather than running inside the build's."""
    from prefect import get_client

    if pool_for(plan, step) != CPU_POOL:
        return True
    # A process pool cannot size a run, and a run that waits on its own worker can deadlock.
    with get_client(sync_client=True) as client:
        return bool(surviving_outages(lambda: client.read_work_pool(CPU_POOL)).type != "process")


def needs_of(plan: Plan, step: Step) -> Estimate:
    """Return what a worker needs to run a step's stages, and to hold the files that they read."""
    stages = stages_of(plan)
    own = [stage for stage in stages if stage.step == step]
    read = {name for stage in own for name in stage.reads}
    needs = in_sequence(stage.resources for stage in own)
    held = sum(s.resources.disk_bytes for s in stages if s.step != step and s.name in read)
    return Estimate(
        disk_bytes=math.ceil((needs.disk_bytes + held) * _DISK_MARGIN),
        memory_bytes=needs.memory_bytes + _RUN_MEMORY_BYTES,
        timeout_seconds=needs.timeout_seconds,
        gpus=needs.gpus if plan.on_gpu else 0,
    )


def job_variables(plan: Plan, step: Step) -> dict[str, Any]:
    """Return what a pool's job template turns into an image and resource requests."""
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
