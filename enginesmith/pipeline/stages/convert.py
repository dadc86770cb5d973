"""The convert stage."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from enginesmith.checkpoint import CONVERTER_VERSION, convert_checkpoint
from enginesmith.hashing import key_of
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.plan import Part
from enginesmith.pipeline.stage import Inputs, Output, Produced, Records, Stage, Step, stage_key
from enginesmith.pipeline.stages.download import original_files
from enginesmith.store import StageOutput
from enginesmith.toolchains.interface import ConvertJob


def checkpoint_inputs(part: Part) -> Inputs:
    """Return what the key of a model's checkpoint is made from."""
    request, quantization = part.request, part.request.quantization
    calibrates = quantization and quantization.calibrates
    windows = request.model.layer_windows
    return part.source.content | {
        # Checkpoints made without this input did not record windows that differ between layers.
        **({"layer_windows": list(windows)} if len(set(windows)) > 1 else {}),
        "dtype": request.dtype,
        "tp_size": request.tp_size,
        "pp_size": request.pp_size,
        "merged_adapters": [source.key for source in part.merged],
        "quantization": quantization and quantization.identity(),
        "calibration": key_of([part.calibration, part.vocabulary]) if calibrates else None,
        # TensorRT-LLM lays quantized weights out for the GPU that it finds.
        "converter": str(part.target) if part.converted_by_toolchain else CONVERTER_VERSION,
    }


def checkpoint_key(part: Part) -> str:
    """Return the cache key of a model's checkpoint."""
    return stage_key(checkpoint_inputs(part))


class Convert(Stage):
    """Converts the model, and its draft, into a checkpoint with one shard for each rank."""

    name = "convert"
    reads = ("download",)

    @property
    def step(self) -> Step:
        return "build" if self.plan.converted_by_toolchain else "prepare"

    @property
    def inputs(self) -> Inputs:
        return self.plan.of_parts(checkpoint_inputs)

    def outputs(self, records: Records) -> dict[str, Output]:
        return {
            part.role("checkpoint"): Output(
                "checkpoint", checkpoint_key(part), partial(_make, part)
            )
            for part in self.plan.parts
        }

    def has_work(self, context: Context, records: Records) -> bool:
        return bool(self._needed(records))

    def run(self, context: Context, records: Records) -> Produced:
        return self.produce(context, records, self._needed(records))

    def _needed(self, records: Records) -> dict[str, Output]:
        """A checkpoint whose engine is stored is made again only if the gate needs it."""
        wanted = {
            part.role("checkpoint")
            for part in self.plan.parts
            if part.folder not in records
            or (part.judged_by_checkpoint and "validation" not in records)
        }
        return {r: o for r, o in self.outputs(records).items() if r in wanted - records.keys()}


def _make(part: Part, context: Context, records: Records, out: Path) -> StageOutput:
    request = part.request
    with ExitStack() as stack:
        model_dir, *merged = (
            stack.enter_context(original_files(context, records, source))
            for source in (part.source, *part.merged)
        )
        if part.converted_by_toolchain:
            scratch = stack.enter_context(context.store.scratch())
            context.toolchain.convert(
                ConvertJob(request, model_dir, part.calibration, out, scratch)
            )
            return StageOutput()
        digests = convert_checkpoint(
            model_dir,
            out,
            dtype=request.dtype,
            tp_size=request.tp_size,
            pp_size=request.pp_size,
            merge=merged,
            digests=True,
        )
    return StageOutput(digests=digests)
