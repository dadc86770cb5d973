"""One run of a plan: what was asked for, and how far it got."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from enginesmith.engine.runtime import Runtime
from enginesmith.errors import EnginesmithError, IntegrityError
from enginesmith.pipeline.plan import Plan
from enginesmith.registry import Manifest, Outcome, Registry
from enginesmith.runtimes import load_runtime
from enginesmith.store import Made, Record, Store
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.interface import Toolchain
from enginesmith.values import Value

log = logging.getLogger(__name__)

State = Literal["ran", "cached", "skipped", "failed"]
STAGES = ("download", "convert", "build", "lora", "validate", "benchmark", "publish")
_PUBLISHED_KINDS = ("engine", "adapter", "tokenizer")


class Options(Value):
    reproduce: str = "enginesmith build RECIPE --revalidate"
    """The command that repeats this run's validation."""
    channel: str = "latest"
    rebuild: bool = False
    revalidate: bool = False
    scheduled: bool = False
    use_pools: bool = False
    """Steps run on other workers, so sources go through the store."""

    @property
    def forced_stages(self) -> set[str]:
        checks = {"validate", "benchmark"} if self.rebuild or self.revalidate else set()
        return checks | ({"build"} if self.rebuild else set())


class Ending(NamedTuple):
    result: dict[str, Any]
    report: Record | None
    failure: EnginesmithError | None


class Job:
    def __init__(self, plan: Plan, store: Store, options: Options, started_at: datetime) -> None:
        self.plan, self.store, self.options, self.started_at = plan, store, options, started_at
        self.registry = Registry(store)
        self.states: dict[str, State] = {}
        self.redo = options.forced_stages
        """Stages that must run once more whatever the store holds."""
        self.reaches_sources = True
        """False on a build worker, which has only the store."""
        self.report: Record | None = None
        self.release: Manifest | None = None
        self.channel: Outcome | None = None
        """What happened to the channel."""
        self._lock = threading.Lock()

    @cached_property
    def toolchain(self) -> Toolchain:
        return load_toolchain(self.plan.toolchain)

    @property
    def runtimes(self) -> list[Runtime]:
        return [
            load_runtime(name, self.plan.target, self.plan.recipe.serving)
            for name in self.plan.runtimes
        ]

    @property
    def stages(self) -> list[str]:
        """Those that this plan has work for."""
        optional = {"lora": self.plan.adapters, "benchmark": self.plan.recipe.benchmark}
        return [stage for stage in STAGES if optional.get(stage, True)]

    @property
    def summary(self) -> dict[str, State]:
        shown = [stage for stage in STAGES if stage != "benchmark" or stage in self.stages]
        return {stage: self.states.get(stage, "skipped") for stage in shown}

    @property
    def result(self) -> dict[str, Any]:
        return {
            "name": self.plan.name,
            "release": self.release and self.release.id,
            "target": self.plan.target.model_dump(),
            "keys": self.plan.keys,
            "stages": self.summary,
            "channel": {"name": self.options.channel, "outcome": self.channel},
            "warnings": list(self.plan.warnings),
        }

    def note(self, stage: str, state: State) -> None:
        """A stage may have several pieces, and ran if any did."""
        with self._lock:
            if not (state == "cached" and self.states.get(stage) in ("ran", "failed")):
                self.states[stage] = state

    def note_cached(self, stages: Iterable[str]) -> None:
        for stage in set(stages).intersection(self.stages):
            self.note(stage, "cached")

    def forget_failures(self) -> None:
        with self._lock:
            self.states = {stage: s for stage, s in self.states.items() if s != "failed"}

    @contextmanager
    def stage(self, stage: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.note(stage, "failed")
            raise

    def produce(
        self, stage: str, kind: str, key: str, make: Callable[[Path], Made], *, gpus: int = 0
    ) -> Record:
        """Look it up or make it, and keep with it how long the making took."""
        held = 0 if self.plan.target.gpu.startswith("cpu-") else gpus

        def timed(folder: Path) -> Made:
            log.info("%s: making %s %s", stage, kind, key[:12])
            start = time.monotonic()
            made = make(folder)
            seconds = round(time.monotonic() - start, 2)
            log.info("%s: took %.1f s", stage, seconds)
            timing = {"wall_seconds": seconds, "gpu_seconds": seconds * held}
            return Made(meta={**made.meta, "timing": timing}, digests=made.digests)

        with self.stage(stage):
            record, ran = self.store.produce(
                kind,
                key,
                timed,
                rebuild=stage in self.redo,
                name=self.plan.name if kind in _PUBLISHED_KINDS else None,
            )
        self.note(stage, "ran" if ran else "cached")
        return record

    def record(self, kind: str, key: str) -> Record:
        """What an earlier stage left."""
        if record := self.store.lookup(kind, key):
            return record
        raise IntegrityError(f"The {kind} {key[:12]} is gone from {self.store.location}.")

    def folder(self, kind: str, key: str) -> Path:
        return self.store.materialize(self.record(kind, key))
