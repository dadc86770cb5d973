"""The benchmark's runs. One seed draws every fault's layer, block and module, and the prompts."""

import random
from functools import partial

from benchmarks.gate.embedded import Embedded
from benchmarks.gate.runs import BLOCK_FAULTS, BlockFault, Engine, Run
from tests.drills import faults

LAYERS = range(30)
MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
FULL_STOP = 30  # SmolLM2's id for "."
SHORT = {"max_new_tokens": 16}


def draw_runs(seed: int) -> list[Run]:
    """Return every run, healthy and faulty."""
    chance = random.Random(seed)
    half, brain, split = Embedded("float16"), Embedded("bfloat16"), Embedded("bfloat16", 3)
    layers = chance.sample(LAYERS, 20)
    return [
        *_healthy(chance, half, 12),
        *_healthy(chance, brain, 12),
        *_healthy(chance, split, 4),
        *(_lost_in_layer(layer, half, SHORT) for layer in layers[:10]),
        *(_lost_in_layer(layer, brain, {}) for layer in layers[10:]),
        *_block_faults(chance, [half, brain] * 2),
        *_other_faults(chance, half, brain, split),
    ]


def _healthy(chance: random.Random, engine: Engine, prompt_sets: int) -> list[Run]:
    return [
        Run("standard suite, base", engine),
        Run("standard suite, adapter", engine, on_adapter=True),
        *(
            Run(f"prompt set {seed}", engine, on_adapter=n % 2 > 0, prompt_set=seed, settings=SHORT)
            for n, seed in enumerate(chance.sample(range(10_000), prompt_sets))
        ),
    ]


def _lost_in_layer(layer: int, engine: Engine, settings: dict[str, int]) -> Run:
    name, during = f"adapter lost in layer {layer}", partial(faults.adapter_scaled, 0, layer=layer)
    fault = {"during": during, "on_adapter": True, "settings": settings}
    return Run(name, engine, "adapter_layer_lost", f" {layer}.", **fault)


def _block_faults(chance: random.Random, engines: list[Engine]) -> list[Run]:
    """Draw one fault for each entry of `engines`, with the kinds in turn."""
    blocks = [(layer, block) for layer in LAYERS for block in ("attention", "mlp")]
    runs = []
    for n, (layer, block) in enumerate(chance.sample(blocks, len(engines))):
        fault = BlockFault(BLOCK_FAULTS[n % len(BLOCK_FAULTS)], layer, block)
        name = f"{block} of layer {layer}: {fault.kind}"
        runs.append(Run(name, engines[n], "wrong_block", block_fault=fault))
    return runs


def _other_faults(chance: random.Random, half: Engine, brain: Engine, split: Engine) -> list[Run]:
    def changed(**changes):
        return partial(faults.requests_changed, **changes)

    def lost_in(module, engine):
        during = partial(faults.adapter_scaled, 0, module=module)
        return f"adapter lost in {module}", engine, "adapter_module_lost", during, module

    modules, scale = chance.sample(MODULES, 2), chance.choice((0.6, 0.7, 0.8, 1.2, 1.3))
    listed = [
        *map(lost_in, modules, (half, brain)),
        (f"adapter x{scale}", brain, "adapter_scale", partial(faults.adapter_scaled, scale)),
        ("adapter not applied", brain, "adapter_not_applied", changed(task_id=lambda _: None)),
        ("sliced as 0.16 does", split, "adapter_sliced", faults.sliced_as_0_16),
        ("rank 0's slice everywhere", split, "adapter_sliced", faults.rank_0_slice_everywhere),
        ("adapter weights never sent", brain, "adapter_not_sent", faults.weights_never_sent),
        ("first token lost", brain, "bos_missing", changed(prompt_ids=lambda ids: ids[1:])),
        ("output capped", brain, "early_stop", changed(max_new_tokens=lambda n: min(n, 10))),
        ("'.' taken for EOS", half, "wrong_eos", changed(end_ids=lambda ids: (*ids, FULL_STOP))),
    ]
    return [
        Run(name, engine, cause, *naming, during=during, on_adapter=True, settings=SHORT)
        for name, engine, cause, during, *naming in listed
    ]
