"""The benchmark's runs. Only the recorder and the final tally see which fault a run has."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tests.drills import faults

ADAPTER, OTHER_ADAPTER = "pirate", "other"
FULL_STOP = 30  # SmolLM2's id for "."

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


@dataclass(frozen=True)
class Engine:
    dtype: str
    tp_size: int
    runtime: str


FP16_TP3 = Engine("float16", 3, "cpp")
BF16_TP3 = Engine("bfloat16", 3, "python")
FP16_TP1 = Engine("float16", 1, "python")
BF16_TP1 = Engine("bfloat16", 1, "cpp")
ENGINES = (FP16_TP3, BF16_TP3, FP16_TP1, BF16_TP1)


@dataclass(frozen=True)
class Run:
    name: str
    engine: Engine
    cause: str | None = None
    """The right diagnosis. None for a healthy run."""
    naming: str = ""
    """Words that the diagnosis must also hold, such as the module."""
    during: Callable[[], AbstractContextManager[Any]] = nullcontext
    damage: Callable[[Path], None] | None = None
    """Done to a copy of the engine."""
    on_adapter: bool = True
    """Whether it is the suite's adapter group or its base group."""
    prompt_set: int | None = None
    """None for the standard suite."""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name}, {self.engine.dtype}, TP {self.engine.tp_size}"


def prompt_set(seed: int, chat: Callable[[str], str]) -> list[str]:
    chance = random.Random(seed)
    questions, openings = (text.replace("\n", "|").split("|") for text in (_QUESTIONS, _OPENINGS))
    return [*map(chat, chance.sample(questions, 2)), *chance.sample(openings, 2)]


def _healthy(engine: Engine) -> list[Run]:
    runs = [
        Run("standard suite, adapter", engine),
        Run("standard suite, base", engine, on_adapter=False),
    ]
    for seed, size in enumerate((4, 4, 4, 2, 2, 1), start=6 * ENGINES.index(engine)):
        runs.append(
            Run(
                f"prompt set {seed}, batch of {size}",
                engine,
                on_adapter=seed % 3 > 0,
                prompt_set=seed,
                settings={"max_batch_size": size, "max_new_tokens": 32 if size > 1 else 16},
            )
        )
    return runs


def _scaled(factor: float, engine: Engine) -> Run:
    during = partial(faults.adapter_scaled, factor)
    return Run(f"adapter scale x{factor}", engine, "adapter_scale", during=during)


def _lost_in_module(module: str, engine: Engine) -> Run:
    during = partial(faults.adapter_scaled, 0, module=module)
    return Run(f"adapter lost in {module}", engine, "adapter_module_lost", module, during)


def _lost_in_layer(layer: int, engine: Engine) -> Run:
    during = partial(faults.adapter_scaled, 0, layer=layer)
    return Run(f"adapter lost in layer {layer}", engine, "adapter_layer_lost", f" {layer}.", during)


def _sliced(how: str, during: Callable[[], Any], engine: Engine) -> Run:
    return Run(f"sliced {how}", engine, "adapter_sliced", during=during)


def _changed(name: str, engine: Engine, cause: str, **changes: Callable[[Any], Any]) -> Run:
    return Run(name, engine, cause, during=partial(faults.requests_changed, **changes))


def _damaged(name: str, engine: Engine, cause: str, damage: Callable[[Path], None]) -> Run:
    return Run(name, engine, cause, damage=damage, on_adapter=False)


def _set(field_name: str, value: float, engine_dir: Path) -> None:
    with faults.edited_config(engine_dir) as config:
        config.get("pretrained_config", config)[field_name] = value


def _swap_gate_and_up(engine_dir: Path) -> None:
    with faults.edited_weights(engine_dir) as tensors:
        fc, gate = (f"transformer.layers.17.mlp.{name}.weight" for name in ("fc", "gate"))
        tensors[fc], tensors[gate] = tensors[gate], tensors[fc]


def _scale_one_projection(factor: float, engine_dir: Path) -> None:
    with faults.edited_weights(engine_dir) as tensors:
        tensors["transformer.layers.20.mlp.proj.weight"] *= factor


_DOWN_ONLY = partial(faults.sliced_as_0_16, faults.DOWN)
_ATTENTION_ONLY = partial(faults.sliced_as_0_16, faults.ATTENTION)
_ONE_LAYER_TRIPLED = partial(faults.adapter_scaled, 3, layer=20)

HEALTHY = [run for engine in ENGINES for run in _healthy(engine)]
FAULTY = [
    *(
        run
        for split, whole in ((FP16_TP3, FP16_TP1), (BF16_TP3, BF16_TP1))
        for run in (
            _changed("adapter not applied", whole, "adapter_not_applied", task_id=lambda _: None),
            _scaled(0.5, whole),
            _sliced("as 0.16 does", faults.sliced_as_0_16, split),
            _sliced("as rank 0 on every rank", faults.rank_0_slice_everywhere, split),
            _changed("first token lost", whole, "bos_missing", prompt_ids=lambda ids: ids[1:]),
            _lost_in_module("k_proj", whole),
            _lost_in_layer(15, whole),
            _damaged("RoPE base lost", whole, "rope_lost", partial(_set, "rotary_base", 10000.0)),
        )
    ),
    Run(
        "another adapter's weights",
        FP16_TP1,
        "wrong_adapter",
        during=partial(faults.other_weights_sent, OTHER_ADAPTER),
    ),
    Run(
        "adapter weights never sent", BF16_TP3, "adapter_not_sent", during=faults.weights_never_sent
    ),
    _scaled(2, BF16_TP1),
    _scaled(0.8, BF16_TP1),
    _scaled(0.9, FP16_TP1),
    _sliced("as 0.16 does, down_proj only", _DOWN_ONLY, BF16_TP3),
    _sliced("as 0.16 does, k and v only", _ATTENTION_ONLY, FP16_TP3),
    _lost_in_module("q_proj", FP16_TP3),
    _lost_in_module("v_proj", BF16_TP1),
    _lost_in_module("down_proj", BF16_TP1),
    _lost_in_layer(2, FP16_TP1),
    _lost_in_layer(28, BF16_TP1),
    _changed("BOS doubled", FP16_TP1, "bos_doubled", prompt_ids=lambda ids: (1, *ids)),
    _changed("output capped at 10", BF16_TP1, "early_stop", max_new_tokens=lambda n: min(n, 10)),
    _changed("EOS ignored", BF16_TP1, "wrong_eos", end_ids=lambda _: ()),
    _changed("'.' taken for EOS", FP16_TP1, "wrong_eos", end_ids=lambda ids: (*ids, FULL_STOP)),
    Run("another tokenizer", BF16_TP1, "other_tokenizer", during=faults.text_read_as_bytes),
    _damaged("another library", FP16_TP3, "library_mismatch", faults.link_against_another_library),
    _damaged("float16 overflow", FP16_TP1, "non_finite", partial(_scale_one_projection, 5e3)),
    # No suspect stands for these, so the right diagnosis is "unexplained".
    _damaged("gate and up swapped in one layer", BF16_TP1, "unexplained", _swap_gate_and_up),
    _damaged("one projection x0.9", FP16_TP1, "unexplained", partial(_scale_one_projection, 0.9)),
    Run("adapter x3 in layer 20", FP16_TP1, "unexplained", during=_ONE_LAYER_TRIPLED),
]

# The subtlest kind of fault, in layers drawn by lot. Change nothing in the gate to suit these.
_DRAWN = random.Random(0).sample([layer for layer in range(30) if layer not in (2, 15, 28)], 10)
HELD_OUT = list(map(_lost_in_layer, _DRAWN, [FP16_TP1, BF16_TP1] * 5))
