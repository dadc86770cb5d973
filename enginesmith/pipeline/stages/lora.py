"""The lora stage."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from enginesmith.lora import LORA_VERSION, convert_adapter
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.folders import source_folder
from enginesmith.pipeline.stage import Inputs, Output, Records, Stage, stage_key
from enginesmith.store import StageOutput
from enginesmith.toolchains.estimates import GIB, Estimate


@dataclass(frozen=True)
class Lora(Stage):
    """Packs one LoRA adapter into the arrays that TensorRT-LLM's runtimes take."""

    adapter: str

    name = "lora"
    step = "prepare"

    @property
    def label(self) -> str:
        return f"lora {self.adapter}"

    @property
    def resources(self) -> Estimate:
        size = sum(entry.size for entry in self.plan.adapters[self.adapter].files.values())
        return Estimate(disk_bytes=3 * size, memory_bytes=GIB + size, timeout_seconds=3600, gpus=0)

    @property
    def inputs(self) -> Inputs:
        model = self.plan.model
        return {
            self.adapter: self.plan.adapters[self.adapter].content
            | {
                "base_config": model.source.config_digest,
                "dtype": model.request.dtype,
                "converter": LORA_VERSION,
            }
        }

    @property
    def key(self) -> str:
        return stage_key(self.inputs[self.adapter])

    def outputs(self, records: Records) -> dict[str, Output]:
        return {f"adapters/{self.adapter}": Output("adapter", self.key, self._pack, published=True)}

    def _pack(self, context: Context, _: Records, out: Path) -> StageOutput:
        model = self.plan.model
        with ExitStack() as stack:
            convert_adapter(
                stack.enter_context(source_folder(self.plan.adapters[self.adapter], context.store)),
                out,
                model=model.request.model,
                dtype=model.request.dtype,
                base=lambda: stack.enter_context(source_folder(model.source, context.store)),
            )
        return StageOutput()
