"""The build stage."""

import logging
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from enginesmith.engine.info import read_engine
from enginesmith.errors import EnginesmithError, IntegrityError
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.plan import Part
from enginesmith.pipeline.stage import Inputs, Output, Produced, Records, Stage, stage_key
from enginesmith.pipeline.stages.convert import checkpoint_key
from enginesmith.store import StageOutput
from enginesmith.toolchains.interface import BuildJob

log = logging.getLogger(__name__)

_TIMING_FILE = "timing.cache"
# With transformers and PEFT it takes seconds to import, and a build only waits for its compiler.
_JUDGE = "enginesmith.gate.judge.comparator"


def engine_inputs(part: Part) -> Inputs:
    """Return what the key of a model's engine is made from."""
    return {"checkpoint": checkpoint_key(part), **part.target.model_dump(), **part.engine.flags}


def engine_key(part: Part) -> str:
    """Return the cache key of a model's engine."""
    return stage_key(engine_inputs(part))


class Build(Stage):
    """Builds the engine of the model, and of its draft, from their checkpoints."""

    name = "build"
    step = "build"
    reads = ("convert",)

    @property
    def inputs(self) -> Inputs:
        return self.plan.of_parts(engine_inputs)

    def outputs(self, records: Records) -> dict[str, Output]:
        return {
            part.folder: Output("engine", engine_key(part), partial(_make, part), published=True)
            for part in self.plan.parts
        }

    def is_forced(self, options: Options) -> bool:
        return options.rebuild

    def has_work(self, context: Context, records: Records) -> bool:
        return super().has_work(context, records) or self._lost_its_checkpoint(records)

    def run(self, context: Context, records: Records) -> Produced:
        made, ran = super().run(context, records)
        if not self._lost_its_checkpoint(records):
            return Produced(made, ran)
        log.info("build: calibration gave another checkpoint than the engine was built from")
        again = self.produce(context, records, {"engine": self.outputs(records)["engine"]}, True)
        return Produced({**made, **again.records}, ran=True)

    def _lost_its_checkpoint(self, records: Records) -> bool:
        """Tell whether the engine would be judged against a checkpoint that is not its own.

        After `gc` took a checkpoint, calibrating again need not give the same weights.
        """
        part, engine = self.plan.model, records.get("engine")
        calibrates = part.request.quantization and part.request.quantization.calibrates
        if not (engine and calibrates and part.judged_by_checkpoint) or "validation" in records:
            return False
        if (checkpoint := records.get("checkpoint")) is None:
            return True
        if built_from := engine.meta.get("checkpoint"):
            return bool(built_from != checkpoint.content)
        return checkpoint.created_at > engine.created_at


def _make(part: Part, context: Context, records: Records, out: Path) -> StageOutput:
    environment, fresh = context.toolchain.measure(), context.options.rebuild
    stored = records[part.role("checkpoint")]
    checkpoint = context.store.materialize(stored)
    with context.store.scratch() as scratch, _timing_cache(context) as cache:
        job = BuildJob(part.request, part.engine, checkpoint, out, scratch, cache, fresh)
        with ThreadPoolExecutor(1) as meanwhile:
            if not context.options.use_pools:  # on a pool, another process validates
                meanwhile.submit(import_module, _JUDGE)
            context.toolchain.build(job)
    engine = read_engine(out).model_dump(mode="json")
    return StageOutput(
        meta={"environment": environment, "engine": engine, "checkpoint": stored.content}
    )


@contextmanager
def _timing_cache(context: Context) -> Iterator[Path]:
    """Yield the path of the kernel timings that builds for one target share, then store them."""
    store, key = context.store, stage_key(context.plan.target.model_dump())
    with store.scratch() as folder:
        cache = folder / _TIMING_FILE
        if not context.options.rebuild and (record := store.lookup("timing", key)):
            with suppress(IntegrityError):
                shutil.copyfile(store.materialize(record) / _TIMING_FILE, cache)
        yield cache
        if cache.exists():
            try:
                store.put("timing", key, folder, StageOutput(), replace=True)
            except EnginesmithError as error:  # they only save time; the engine is worth more
                log.warning("The builder's kernel timings were not stored: %s", error)
