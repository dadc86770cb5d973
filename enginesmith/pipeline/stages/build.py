"""Engines."""

import contextlib
import shutil
from pathlib import Path

from enginesmith.engine.info import read_engine
from enginesmith.errors import IntegrityError
from enginesmith.pipeline.job import Job
from enginesmith.pipeline.plan import Part, stage_key
from enginesmith.store import Made
from enginesmith.toolchains.interface import BuildJob

_TIMING_FILE = "timing.cache"


def build(job: Job, part: Part) -> None:
    timing_key = stage_key(part.target.model_dump())
    fresh = "build" in job.redo

    def make(out: Path) -> Made:
        environment = job.toolchain.measure()
        checkpoint_dir = job.folder("checkpoint", part.checkpoint_key)
        with job.store.scratch() as scratch, job.store.scratch() as timing:
            cache = timing / _TIMING_FILE
            if not fresh:
                with contextlib.suppress(IntegrityError):
                    shutil.copyfile(job.folder("timing", timing_key) / _TIMING_FILE, cache)
            job.toolchain.build(
                BuildJob(part.request, part.engine, checkpoint_dir, out, scratch, cache, fresh)
            )
            if cache.exists():
                job.store.put("timing", timing_key, timing, Made(), replace=True)
        engine = read_engine(out).model_dump(mode="json")
        return Made(meta={"environment": environment, "engine": engine})

    job.produce("build", "engine", part.engine_key, make, gpus=1)
