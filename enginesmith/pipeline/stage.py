"""What a stage declares about itself, and how its outputs are looked up or made."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from enginesmith.hashing import key_of
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.plan import Plan
from enginesmith.store import Record, StageOutput
from enginesmith.toolchains.estimates import Estimate, estimate

log = logging.getLogger(__name__)

KEY_VERSION = 1

Step = Literal["prepare", "build", "validate"]
"""Stages that share a worker. `prepare` runs on the CPU pool, the others on the GPU's pool."""
Inputs = dict[str, Any]
Records = Mapping[str, Record]
"""Stored outputs by their role, such as "engine" or "adapters/support"."""


def stage_key(inputs: Inputs) -> str:
    """Return the cache key of an output that is made from these inputs."""
    return key_of({"format_version": KEY_VERSION, **inputs})


@dataclass(frozen=True)
class Output:
    """One entry that a stage keeps in the store."""

    kind: str
    key: str
    make: Callable[[Context, Records, Path], StageOutput]
    """Fills an empty folder, given the outputs of the earlier stages."""
    published: bool = False
    """Whether releases carry it, so that it is stored where their readers can reach it."""


class Produced(NamedTuple):
    """A stage's outputs, and whether any of them had to be made."""

    records: Records
    ran: bool


@dataclass(frozen=True)
class Stage(ABC):
    """One task of the pipeline. `plan`, placement and the summary are derived from these."""

    plan: Plan

    name: ClassVar[str]
    """Its row in `plan` and `build`. Several stages may share one."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The names of the stages whose files it needs on its worker's disk."""
    decides_release: ClassVar[bool] = False
    """Whether its inputs are part of the release's key."""

    @property
    def label(self) -> str:
        """The name of its task run, which no other stage of the plan has."""
        return self.name

    @property
    @abstractmethod
    def step(self) -> Step:
        """Where it runs."""

    @property
    def resources(self) -> Estimate:
        """Its timeout, and the disk, memory and GPUs that it takes."""
        return estimate_for(self.plan, self.name)

    @property
    @abstractmethod
    def inputs(self) -> Inputs:
        """The readable form of its keys. Manifests keep it, so a miss can say what changed."""

    @abstractmethod
    def outputs(self, records: Records) -> dict[str, Output]:
        """Return what it stores, by role, leaving out any whose key needs a missing record."""

    def is_forced(self, options: Options) -> bool:
        """Return whether the run must make its outputs again even if they are stored."""
        return False

    def can_overlap(self, context: Context, count: int) -> bool:
        """Return whether this machine should run `count` stages of its kind at the same time."""
        return False

    def has_work(self, context: Context, records: Records) -> bool:
        """Return whether it has something to make, given all that the store holds."""
        return bool(self.outputs(records).keys() - records.keys())

    def run(self, context: Context, records: Records) -> Produced:
        """Make the outputs that are missing from `records`."""
        outputs = self.outputs(records)
        return self.produce(
            context, records, {r: o for r, o in outputs.items() if r not in records}
        )

    def produce(
        self, context: Context, records: Records, outputs: Mapping[str, Output], again: bool = False
    ) -> Produced:
        """Look each output up or make it, and keep with it how long the making took."""
        found, ran = {}, False
        for role, output in outputs.items():

            def timed(folder: Path, output: Output = output) -> StageOutput:
                log.info("%s: making %s %s", self.label, output.kind, output.key[:12])
                start = time.monotonic()
                made = output.make(context, records, folder)
                seconds = time.monotonic() - start
                gpus = self.resources.gpus if self.plan.on_gpu else 0
                own = {"wall_seconds": seconds, "gpu_seconds": seconds * gpus}
                timing = total_timing([own, made.meta.get("timing", {})])
                return StageOutput(meta={**made.meta, "timing": timing}, digests=made.digests)

            found[role], was_made = context.store.produce(
                output.kind,
                output.key,
                timed,
                rebuild=again or self.is_forced(context.options),
                name=self.plan.name if output.published else None,
            )
            ran |= was_made
        return Produced(found, ran)


def estimate_for(plan: Plan, name: str) -> Estimate:
    """Return the toolchain's estimate for the named stage, over the model and its draft."""
    return in_sequence(estimate(part.request, part.engine)[name] for part in plan.parts)


def in_sequence(estimates: Iterable[Estimate]) -> Estimate:
    """Return what one worker needs to do these things one after the other."""
    each = list(estimates)
    return Estimate(
        disk_bytes=sum(needs.disk_bytes for needs in each),
        memory_bytes=max(needs.memory_bytes for needs in each),
        timeout_seconds=sum(needs.timeout_seconds for needs in each),
        gpus=max(needs.gpus for needs in each),
    )


def total_timing(timings: list[dict[str, float]]) -> dict[str, float]:
    """Add up the `timing` of several records."""
    units = ("wall_seconds", "gpu_seconds")
    return {unit: round(sum(timing.get(unit, 0) for timing in timings), 2) for unit in units}
