"""Real llama.cpp, asked as `validate --url` asks and judged against its healthy GGUF file."""

import json
import tempfile
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.gate.runs import ADAPTER, LIMITS, BlockFault, Run, Setup
from enginesmith.checkpoint.gguf_file import gguf_weights
from enginesmith.engine.runtime import Bundle, Recording
from enginesmith.gate.judge.protocol import Vocabulary
from enginesmith.gate.judge.quantization import tensors_of
from enginesmith.gate.judge.scored import EngineUnderTest
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Precision
from enginesmith.gate.server.runtime import ServerRuntime
from enginesmith.model.config import read_model
from tests.support.llama_cpp import changed_copy, llama_server, write_adapter_gguf, write_gguf


@dataclass
class LlamaCpp:
    """llama-server on one thread. The healthy one stays up for all runs that leave it alone."""

    kind: str
    """The GGUF type of its matrices, such as Q8_0."""
    is_quantized = True
    always_stops = True
    _healthy: str | None = None

    @property
    def label(self) -> str:
        return f"llama.cpp {self.kind}"

    def record(self, setup: Setup, run: Run) -> Recording:
        model = self._file(setup)
        if not (run.block_fault or run.server_options or run.adapter_scale != 1):
            self._healthy = self._healthy or setup.stack.enter_context(_serve(setup, model))
            return _ask(setup, run, self._healthy)
        with tempfile.TemporaryDirectory(dir=setup.folder) as scratch:
            if run.block_fault:
                model = _damaged(setup, run.block_fault, model, Path(scratch, model.name))
            with _serve(setup, model, run.adapter_scale, *run.server_options) as url:
                return _ask(setup, run, url)

    def reference(self, setup: Setup) -> ReferenceModel:
        weights = gguf_weights(self._file(setup), read_model(setup.model_dir))
        return ReferenceModel(setup.model_dir, setup.adapters, weights=partial(tensors_of, weights))

    def under_test(self, setup: Setup) -> EngineUnderTest:
        precision = Precision.of_format("bfloat16", self.kind).unpacked()  # as without --dtype
        vocabulary = Vocabulary(setup.tokens, setup.vocab_size)
        return EngineUnderTest(vocabulary, precision, adapters=(*setup.adapters,))

    def _file(self, setup: Setup) -> Path:
        path = setup.folder / f"{self.kind}.gguf"
        return path if path.exists() else write_gguf(path, setup.model_dir, self.kind, "smollm")


def _serve(setup: Setup, model: Path, scale: float = 1, *flags: str) -> AbstractContextManager[str]:
    adapter = setup.folder / f"{ADAPTER}.gguf"
    if not adapter.exists():
        write_adapter_gguf(adapter, setup.adapters[ADAPTER], setup.model_dir)
    # A scale of 0 would mean "loaded, but not applied by default".
    return llama_server(model, "--lora-scaled", f"{adapter}:{scale or 1e-9}", *flags)


def _ask(setup: Setup, run: Run, url: str) -> Recording:
    with closing(ServerRuntime(url, str(setup.model_dir))) as runtime:
        runtime.prepare(setup.tokens, setup.vocab_size, setup.adapters, LIMITS.max_seq_len, 1800)
        return runtime.run(Bundle(setup.folder), setup.group(run).batches, setup.folder, 1800)


def _damaged(setup: Setup, fault: BlockFault, healthy: Path, path: Path) -> Path:
    changed = fault.apply(load_file(setup.model_dir / "model.safetensors"))
    config = json.loads((setup.model_dir / "config.json").read_text())
    return changed_copy(healthy, path, {n: t.float().numpy() for n, t in changed.items()}, config)
