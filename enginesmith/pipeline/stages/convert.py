"""Checkpoints and packed adapters."""

from contextlib import ExitStack
from pathlib import Path

from enginesmith.checkpoint import convert_checkpoint
from enginesmith.lora import convert_adapter
from enginesmith.pipeline.folders import original_files
from enginesmith.pipeline.job import Job
from enginesmith.pipeline.plan import Part
from enginesmith.store import Made
from enginesmith.toolchains.interface import ConvertJob


def convert(job: Job, part: Part) -> None:
    if "build" not in job.redo and job.store.lookup("engine", part.engine_key):
        return
    request = part.request

    def make(out: Path) -> Made:
        with ExitStack() as stack:
            model_dir, *merged = (
                stack.enter_context(original_files(job, source))
                for source in (part.source, *part.merged)
            )
            if part.converted_by_toolchain:
                scratch = stack.enter_context(job.store.scratch())
                job.toolchain.convert(
                    ConvertJob(request, model_dir, part.calibration, out, scratch)
                )
                return Made()
            digests = convert_checkpoint(
                model_dir,
                out,
                dtype=request.dtype,
                tp_size=request.tp_size,
                pp_size=request.pp_size,
                merge=merged,
                digests=True,
            )
        return Made(digests=digests)

    gpus = int(part.converted_by_toolchain)
    job.produce("convert", "checkpoint", part.checkpoint_key, make, gpus=gpus)


def convert_lora(job: Job, name: str) -> None:
    request = job.plan.model.request

    def make(out: Path) -> Made:
        with original_files(job, job.plan.adapters[name]) as folder:
            convert_adapter(folder, out, model=request.model, dtype=request.dtype)
        return Made()

    job.produce("lora", "adapter", job.plan.adapter_key(name), make)
