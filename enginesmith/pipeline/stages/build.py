"""The build stage."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from enginesmith.engine.info import read_engine
from enginesmith.errors import EnginesmithError, IntegrityError
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.plan import Part
from enginesmith.pipeline.stage import Inputs, Output, Records, Stage, stage_key
from enginesmith.pipeline.stages.convert import checkpoint_key
from enginesmith.store import Made
from enginesmith.toolchains.interface import BuildJob

log = logging.getLogger(__name__)

_TIMING_FILE = "timing.cache"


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


def _make(part: Part, context: Context, records: Records, out: Path) -> Made:
    environment, fresh = context.toolchain.measure(), context.options.rebuild
    checkpoint = context.store.materialize(records[part.role("checkpoint")])
    with context.store.scratch() as scratch, _timing_cache(context) as cache:
        job = BuildJob(part.request, part.engine, checkpoint, out, scratch, cache, fresh)
        context.toolchain.build(job)
    engine = read_engine(out).model_dump(mode="json")
    return Made(meta={"environment": environment, "engine": engine})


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
                store.put("timing", key, folder, Made(), replace=True)
            except EnginesmithError as error:  # they only save time; the engine is worth more
                log.warning("The builder's kernel timings were not stored: %s", error)
