"""What a run of the benchmark is. Only its engine and the final tally see a run's fault."""

import random
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from enginesmith.engine.info import Limits
from enginesmith.engine.runtime import Recording
from enginesmith.gate.judge.scored import EngineUnderTest
from enginesmith.gate.prompts import PromptWriter
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.settings import GateSettings
from enginesmith.gate.suite import Group, Suite
from enginesmith.model.tokens import Tokens

ADAPTER = "pirate"
LIMITS = Limits(max_batch_size=16, max_input_len=511, max_seq_len=512, max_num_tokens=4096)
# The standard suite, with its two long checks cut to what two cores afford many times over.
CAPS = {"long_prompt_tokens": 48, "long_generation_tokens": 48, "max_batch_size": 16}
HEAD_SIZE, RANKS = 64, 3  # SmolLM2-135M's, and the only tensor parallelism that it allows

# Model-written.
_QUESTIONS = """Why is the sea salty?|Suggest a name for a bakery.|How do I boil an egg?
What is a black hole?|Tell me a joke about cats.|Describe a rainy morning.|Who was Marie Curie?
How does a bicycle stay up?|What should I cook tonight?|Explain inflation simply.
Write a line about autumn.|Is coffee good for me?|How do plants drink?|Name three rivers.
What makes a good friend?|How do I learn the guitar?|What is Python used for?|Why do cats purr?"""
_OPENINGS = """The old train left the station and|def fibonacci(n):|In 1850, the city of
My grandmother always said that|The best way to keep bread fresh|Dear neighbours,
Scientists were surprised when|Step 1: Take a sheet of paper and|Der Zug fährt um acht Uhr
The rules of the game are|It was the last day of summer, and|Ingredients: 2 cups of"""

BLOCK_FAULTS = ("zeroed", "all-reduce lost", "doubled", "shards out of order", "halves swapped")


@dataclass(frozen=True)
class BlockFault:
    """Wrong weights in one block of the base model."""

    kind: str
    layer: int
    block: str

    def apply(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Return the torch tensors that change, from all of them by their transformers names."""
        is_mlp = self.block == "mlp"
        prefix = f"model.layers.{self.layer}.{'mlp' if is_mlp else 'self_attn'}"
        if self.kind == "halves swapped" and is_mlp:
            gate, up = (f"{prefix}.{name}_proj.weight" for name in ("gate", "up"))
            return {gate: weights[up].clone(), up: weights[gate].clone()}
        if self.kind == "halves swapped":  # RoPE's two halves are interleaved, as GPT-J has them
            stored = {name: weights[name] for name in (f"{prefix}.{x}_proj.weight" for x in "qk")}
            return {
                name: rows.view(-1, 2, HEAD_SIZE // 2, rows.shape[1]).swapaxes(1, 2).flatten(0, 2)
                for name, rows in stored.items()
            }
        name = f"{prefix}.{'down' if is_mlp else 'o'}_proj.weight"
        output, share = weights[name].clone(), weights[name].shape[1] // RANKS
        if self.kind == "shards out of order":
            return {name: output.roll(share, dims=1)}
        if self.kind == "all-reduce lost":
            output[:, share:] = 0
            return {name: output}
        return {name: output * {"zeroed": 0, "doubled": 2}[self.kind]}


@dataclass(frozen=True)
class Setup:
    """The model and the adapter that all runs share."""

    folder: Path
    """For files that are worth keeping between runs."""
    model_dir: Path
    tokens: Tokens
    vocab_size: int
    adapters: dict[str, Path]
    stack: ExitStack = field(default_factory=ExitStack)
    """Closes after an engine's last run, for what it keeps running until then."""

    def group(self, run: "Run") -> Group:
        """Return the requests of a run."""
        settings = CAPS | run.settings
        if run.prompt_set is not None:
            chance = random.Random(run.prompt_set)
            questions, openings = (x.replace("\n", "|").split("|") for x in (_QUESTIONS, _OPENINGS))
            writer = PromptWriter(self.tokens, self.vocab_size, LIMITS.max_input_len)
            prompts = [writer.chat(chance.choice(questions)).text, *chance.sample(openings, 2)]
            settings |= {"suite": "none", "prompts": prompts}
        chosen, stops = GateSettings(**settings), run.engine.always_stops
        suite = Suite(chosen, self.tokens, self.vocab_size, LIMITS, "benchmark", always_stops=stops)
        base, adapter, _ = suite.groups([ADAPTER], speculates=False)
        return adapter if run.on_adapter else base


class Engine(Protocol):
    """Something that answers a run's requests, and says how the gate is to judge it."""

    label: str
    is_quantized: bool
    always_stops: bool

    def record(self, setup: Setup, run: "Run") -> Recording: ...

    def reference(self, setup: Setup) -> ReferenceModel: ...

    def under_test(self, setup: Setup) -> EngineUnderTest: ...


@dataclass(frozen=True)
class Run:
    """One group of requests on one engine, healthy or with one fault."""

    name: str
    engine: Engine
    cause: str | None = None
    """The right diagnosis. None for a healthy run."""
    naming: str = ""
    """Words that the diagnosis must also hold, such as the module."""
    block_fault: BlockFault | None = None
    during: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A fault that holds while an embedded engine runs."""
    server_options: tuple[str, ...] = ()
    """A fault in llama.cpp's command line."""
    adapter_scale: float = 1.0
    """A fault in llama.cpp's requests."""
    on_adapter: bool = False
    """Whether it is the suite's adapter group or its base group."""
    prompt_set: int | None = None
    """The seed of three prompts to ask instead of the standard suite."""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name}, {self.engine.label}"
