"""The benchmark's runs. One seed draws every fault's layer, block and module, and the prompts."""

import random
from functools import partial
from typing import Any

from benchmarks.gate.embedded import Embedded
from benchmarks.gate.llama_cpp import LlamaCpp
from benchmarks.gate.quantized import WeightOnly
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
    int8, int4 = WeightOnly("bfloat16", bits=8), WeightOnly("float16", bits=4)
    q8, q4 = LlamaCpp("Q8_0"), LlamaCpp("Q4_0")
    layers = chance.sample(LAYERS, 20)
    prompt_sets = [(half, 9), (brain, 11), (split, 4), (int8, 6), (int4, 6), (q8, 11), (q4, 5)]
    return [
        *(Run("standard suite, base", engine) for engine in (half, brain, int4, q8, q4)),
        *(Run("standard suite, adapter", engine, on_adapter=True) for engine in (half, brain, q8)),
        *(run for engine, count in prompt_sets for run in _healthy(chance, engine, count)),
        *(_lost_in_layer(layer, half, SHORT) for layer in layers[:10]),
        *(_lost_in_layer(layer, brain, {}) for layer in layers[10:]),
        *_block_faults(chance, [*[q8] * 11, *[q4] * 3, *[int8, int4] * 2, half, brain]),
        *_server_faults(chance, q8, q4),
        *_adapter_faults(chance, half, brain, split),
        *_request_faults(chance, half, brain),
    ]


def _few_prompts(chance: random.Random, on_adapter: bool = True) -> dict[str, Any]:
    return {"prompt_set": chance.randrange(10**6), "on_adapter": on_adapter, "settings": SHORT}


def _healthy(chance: random.Random, engine: Engine, count: int) -> list[Run]:
    drawn = [_few_prompts(chance, number % 2 > 0) for number in range(count)]
    return [Run(f"prompt set {each['prompt_set']}", engine, **each) for each in drawn]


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


def _server_faults(chance: random.Random, q8: Engine, q4: Engine) -> list[Run]:
    rope, cache = ("--rope-freq-base", "10000"), ("-ctk", "q4_0", "-ctv", "q4_0", "-fa", "on")
    bos = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")
    template, brief = ("--chat-template", "chatml"), {"max_new_tokens": 1}
    return [
        Run("RoPE base lost", q4, "rope_lost", server_options=rope, settings=SHORT),
        Run("4-bit KV cache", q8, "kv_cache_quantized", server_options=cache),
        Run("BOS added", q8, "bos_doubled", server_options=bos, settings=brief),
        Run("another template", q8, "other_chat_template", server_options=template, settings=brief),
        Run("adapter x0", q4, "adapter_not_applied", adapter_scale=0, **_few_prompts(chance)),
        Run("adapter x0.5", q8, "adapter_scale", adapter_scale=0.5, **_few_prompts(chance)),
    ]


def _adapter_faults(chance: random.Random, half: Engine, brain: Engine, split: Engine) -> list[Run]:
    def scaled(name, engine, cause, naming, factor, module=None):
        during = partial(faults.adapter_scaled, factor, module=module)
        return Run(name, engine, cause, naming, during=during, on_adapter=True, settings=SHORT)

    lost = zip(chance.sample(MODULES, 2), (half, brain), strict=True)
    scale = chance.choice((0.6, 0.7, 0.8, 1.2, 1.3))
    gross = [
        ("sliced as 0.16 does", split, "adapter_sliced", faults.sliced_as_0_16),
        (
            "down_proj sliced so",
            split,
            "adapter_sliced",
            partial(faults.sliced_as_0_16, faults.DOWN),
        ),
        ("rank 0's slice everywhere", split, "adapter_sliced", faults.rank_0_slice_everywhere),
        ("adapter weights never sent", brain, "adapter_not_sent", faults.weights_never_sent),
    ]
    return [
        *(scaled(f"adapter lost in {m}", e, "adapter_module_lost", m, 0, m) for m, e in lost),
        scaled(f"adapter x{scale}", brain, "adapter_scale", "", scale),
        *(Run(*named, during=during, **_few_prompts(chance)) for *named, during in gross),
    ]


def _request_faults(chance: random.Random, half: Engine, brain: Engine) -> list[Run]:
    listed = [
        ("adapter not applied", brain, "adapter_not_applied", {"task_id": lambda _: None}),
        ("first token lost", brain, "bos_missing", {"prompt_ids": lambda ids: ids[1:]}),
        ("BOS doubled", half, "bos_doubled", {"prompt_ids": lambda ids: (1, *ids)}),
        ("output capped at 10", brain, "early_stop", {"max_new_tokens": lambda n: min(n, 10)}),
    ]
    ignored = partial(faults.requests_changed, end_ids=lambda _: ())
    stopped = partial(faults.requests_changed, end_ids=lambda ids: (*ids, FULL_STOP))
    return [
        *(
            Run(*named, during=partial(faults.requests_changed, **changes), **_few_prompts(chance))
            for *named, changes in listed
        ),
        Run("EOS ignored", half, "wrong_eos", during=ignored, settings=SHORT),
        Run(
            "'.' taken for EOS", half, "wrong_eos", during=stopped, on_adapter=True, settings=SHORT
        ),
        Run(
            "another tokenizer",
            half,
            "other_tokenizer",
            during=faults.text_read_as_bytes,
            prompt_set=0,
            settings={"max_new_tokens": 1},
        ),
    ]
