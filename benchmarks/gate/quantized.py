"""The `torch` toolchain's weight-only engines, judged against their healthy checkpoint."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.gate.embedded import Embedded
from benchmarks.gate.runs import Setup
from enginesmith.checkpoint.quantized import possible_weights
from enginesmith.engine.runtime import Bundle
from enginesmith.gate.judge.quantization import tensors_of
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.model.config import read_model
from tests.support.engines import build_bundle


@dataclass
class WeightOnly(Embedded):
    """A fault in a block is in the engine alone, so only its answers can give it away."""

    bits: int = 8
    is_quantized = True

    @property
    def label(self) -> str:
        return f"INT{self.bits}, {super().label}"

    def reference(self, setup: Setup) -> ReferenceModel:
        root = Path(setup.stack.enter_context(tempfile.TemporaryDirectory(dir=setup.folder)))
        checkpoint = self._build(root, setup.model_dir, {}).engine_dir
        (weights,) = possible_weights(checkpoint, read_model(setup.model_dir))
        return ReferenceModel(setup.model_dir, setup.adapters, weights=partial(tensors_of, weights))

    def _build(self, root: Path, model_dir: Path, adapters: dict[str, Path]) -> Bundle:
        layout = {"dtype": self.dtype, "tp_size": self.tp_size, "compiled": False}
        method = f"int{self.bits}_weight_only"
        return build_bundle(root / "bundle", model_dir, adapters, quantization=method, **layout)
