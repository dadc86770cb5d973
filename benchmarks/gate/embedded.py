"""The `torch` toolchain's engines, unquantized, as the benchmark runs them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.gate.runs import BlockFault, Run, Setup
from enginesmith.engine.runtime import Bundle, Recording
from enginesmith.gate.judge.protocol import Vocabulary
from enginesmith.gate.judge.scored import EngineUnderTest
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Precision
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from tests.drills.sessions import kept_loaded
from tests.support.engines import build_bundle


@dataclass
class Embedded:
    """An eager engine. The healthy one stays loaded for all runs that leave its files alone."""

    dtype: str
    tp_size: int = 1
    is_quantized = always_stops = False
    _healthy: Bundle | None = None

    @property
    def label(self) -> str:
        return f"{self.dtype}, TP {self.tp_size}"

    def record(self, setup: Setup, run: Run) -> Recording:
        with tempfile.TemporaryDirectory(dir=setup.folder) as name:
            scratch = Path(name)
            if run.block_fault:
                bundle = self._build(scratch, damaged_model(setup, run.block_fault, scratch), {})
            else:
                bundle = self._healthy = self._healthy or self._start(setup)
            runtime = EmbeddedRuntime("python", compiled=False)
            with run.during():
                return runtime.run(bundle, setup.group(run).batches, scratch, 1800)

    def reference(self, setup: Setup) -> ReferenceModel:
        return ReferenceModel(setup.model_dir, setup.adapters)

    def under_test(self, setup: Setup) -> EngineUnderTest:
        vocabulary = Vocabulary(setup.tokens, setup.vocab_size)
        return EngineUnderTest(vocabulary, Precision(self.dtype), self.tp_size, (*setup.adapters,))

    def _start(self, setup: Setup) -> Bundle:
        root = Path(setup.stack.enter_context(tempfile.TemporaryDirectory(dir=setup.folder)))
        bundle = self._build(root, setup.model_dir, setup.adapters)
        setup.stack.enter_context(kept_loaded(bundle, root / "session.log"))
        return bundle

    def _build(self, root: Path, model_dir: Path, adapters: dict[str, Path]) -> Bundle:
        layout = {"dtype": self.dtype, "tp_size": self.tp_size, "compiled": False}
        return build_bundle(root / "bundle", model_dir, adapters, **layout)


def damaged_model(setup: Setup, fault: BlockFault, root: Path) -> Path:
    """Write a copy of the model with a fault in its weights, and return its folder."""
    folder = root / "damaged"
    folder.mkdir()
    for path in setup.model_dir.iterdir():
        if path.suffix != ".safetensors":
            (folder / path.name).symlink_to(path)
    weights = load_file(setup.model_dir / "model.safetensors")
    save_file(weights | fault.apply(weights), folder / "model.safetensors")
    return folder
