"""Runs the embedded toolchain, with and without faults, and saves what it answered."""

import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gate import runs
from benchmarks.gate.runs import ADAPTER, OTHER_ADAPTER, Engine, Run
from enginesmith.engine.info import Limits
from enginesmith.engine.runtime import Bundle
from enginesmith.files import write_json
from enginesmith.gate.prompts import PromptWriter
from enginesmith.gate.settings import GateSettings
from enginesmith.gate.suite import Group, Suite
from enginesmith.model.config import read_model
from enginesmith.model.tokens import Tokens, load_tokens
from enginesmith.sources import local_copy
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from tests.drills.faults import copy_bundle
from tests.drills.sessions import kept_loaded
from tests.support.engines import build_bundle
from tests.support.models import write_adapter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMITS = Limits(max_batch_size=8, max_input_len=511, max_seq_len=512, max_num_tokens=4096)
# The standard suite, with its two long checks cut to what two cores afford 70 times.
CAPS = {"long_prompt_tokens": 192, "long_generation_tokens": 48}


@dataclass(frozen=True)
class Setup:
    folder: Path
    model_dir: Path
    tokens: Tokens
    vocab_size: int
    adapters: dict[str, Path]

    def recording_path(self, run: Run) -> Path:
        return self.folder / "recordings" / f"{run.label}.json"

    def group(self, run: Run) -> Group:
        settings = CAPS | run.settings
        if run.prompt_set is not None:
            writer = PromptWriter(self.tokens, self.vocab_size, LIMITS.max_input_len)
            prompts = runs.prompt_set(run.prompt_set, lambda text: writer.chat(text).text)
            settings |= {"suite": "none", "prompts": prompts}
        suite = Suite(GateSettings(**settings), self.tokens, self.vocab_size, LIMITS, "embedded")
        base, adapter, _ = suite.groups([ADAPTER], speculates=False)
        return adapter if run.on_adapter else base


def set_up(folder: Path) -> Setup:
    """The demo's trained adapter, and a seeded one to be mistaken for it."""
    from demo.train_adapter import train

    model_dir = local_copy(MODEL, "model")
    adapters = {name: folder / "adapters" / name for name in (ADAPTER, OTHER_ADAPTER)}
    if not (adapters[ADAPTER] / "adapter_model.safetensors").exists():
        with redirect_stdout(sys.stderr):  # stdout is the record
            train(model_dir, adapters[ADAPTER])
    write_adapter(adapters[OTHER_ADAPTER], model_dir, rank=4, gain=0.02)
    vocab_size = read_model(model_dir).vocab_size
    return Setup(folder, model_dir, load_tokens(model_dir), vocab_size, adapters)


def record(setup: Setup, engine: Engine, chosen: list[Run]) -> None:
    """Build the engine, then keep it loaded for all the runs that leave its files alone."""
    with tempfile.TemporaryDirectory(dir=setup.folder) as name:
        scratch, compiled = Path(name), engine.runtime == "cpp"
        bundle = build_bundle(
            scratch / "bundle",
            setup.model_dir,
            setup.adapters,
            dtype=engine.dtype,
            tp_size=engine.tp_size,
            compiled=compiled,
        )
        with kept_loaded(bundle, scratch / "session.log", compiled):
            for run in chosen:
                if not run.damage:
                    _record(setup, run, bundle, scratch)
        for run in chosen:
            if run.damage:
                damaged = copy_bundle(bundle, scratch / "damaged")
                run.damage(damaged.engine_dir)
                _record(setup, run, damaged, damaged.root)
                shutil.rmtree(damaged.root)


def _record(setup: Setup, run: Run, bundle: Bundle, workdir: Path) -> None:
    print(f"Recording {run.label}", file=sys.stderr)
    runtime = EmbeddedRuntime(run.engine.runtime, run.engine.runtime == "cpp")
    with run.during():
        recording = runtime.run(bundle, setup.group(run).batches, workdir, 1800)
    write_json(setup.recording_path(run), recording.model_dump(mode="json"))
