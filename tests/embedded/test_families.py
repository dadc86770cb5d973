"""Each family and layout against transformers and PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from enginesmith.engine.runtime import Request
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from tests.embedded.reference import NOISE, load_reference, prompt_of, regret
from tests.support.engines import build_bundle
from tests.support.models import FIXTURES, write_adapter, write_model

pytestmark = pytest.mark.integration

QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 16}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 24}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
# Changes to the test model, TP and PP.
VARIANTS = {
    "one rank": ({}, 1, 1),
    "sliding window": (MISTRAL, 2, 1),
    "qwen3": (QWEN3, 2, 2),
    "biases": ({"attention_bias": True, "mlp_bias": True}, 2, 1),
    "linear rope": ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 1, 2),
    "dynamic rope": ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, 1, 1),
    "llama3 rope, padded vocabulary": ({"rope_scaling": LLAMA3_ROPE, "vocab_size": 101}, 4, 1),
    "yarn, and a window in the second layer": (
        {
            **MISTRAL,
            "rope_scaling": YARN,
            "max_position_embeddings": 64,
            "head_dim": 8,
            "layer_types": ["full_attention", "sliding_attention"],
        },
        1,
        2,
    ),
    "three ranks": ({"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48}, 3, 1),
}


def add_biases(model):
    weights, generator = load_file(model / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        bias = torch.randn(len(weights[name]), generator=generator)
        weights[name.replace(".weight", ".bias")] = (0.3 * bias).bfloat16()
    save_file(weights, model / "model.safetensors")


def check_against_reference(bundle, model, adapters, dtype, *, compiled):
    """One batch of the base model and every adapter, from one token to a prompt fed in pieces."""
    names = [None, *adapters]
    requests = [
        Request(id=f"{name} {n}", prompt_ids=prompt_of(n), max_new_tokens=16 + n % 7, adapter=name)
        for name in names
        for n in (1, 12, 220)
    ]
    recording = EmbeddedRuntime("any", compiled).run(bundle, [requests], bundle.root, 600)
    assert recording.failure is None, recording.log
    references = {name: load_reference(model, adapters.get(name)) for name in names}
    for request, answer in zip(requests, recording.answers, strict=True):
        assert (answer.id, answer.finish_reason) == (request.id, "length"), answer.error
        assert len(answer.output_ids) == request.max_new_tokens
        found = regret(references[request.adapter], request.prompt_ids, answer.output_ids)
        assert found <= NOISE[dtype], request.id
    assert len({answer.output_ids for answer in recording.answers[1::3]}) == len(names)


@pytest.mark.parametrize("variant", VARIANTS)
def test_eager_ranks_compute_what_transformers_does(tmp_path, variant):
    changes, tp_size, pp_size = VARIANTS[variant]
    model = write_model(tmp_path / "model", tokenizer=False, **changes)
    if changes.get("mlp_bias"):
        add_biases(model)
    adapters = {"all": write_adapter(tmp_path / "adapter", model)}
    layout = {"tp_size": tp_size, "pp_size": pp_size, "dtype": "float32", "compiled": False}
    bundle = build_bundle(tmp_path / "a bundle", model, adapters, **layout)
    check_against_reference(bundle, model, adapters, "float32", compiled=False)


@pytest.mark.parametrize(
    ("name", "dtype", "tp_size", "pp_size"),
    [
        ("llama-gqa", "float32", 4, 2),
        ("llama-tied-llama3rope", "bfloat16", 2, 2),
        ("mistral", "float16", 2, 1),
        ("qwen2", "float32", 4, 1),
    ],
)
def test_fixtures_run_from_their_checkpoints(tmp_path, name, dtype, tp_size, pp_size):
    model = FIXTURES / "models" / name
    folders = (FIXTURES / "adapters").iterdir() if name == "llama-gqa" else ()
    adapters = {folder.name: folder for folder in folders}
    layout = {"tp_size": tp_size, "pp_size": pp_size, "dtype": dtype, "compiled": False}
    bundle = build_bundle(tmp_path, model, adapters, **layout)
    check_against_reference(bundle, model, adapters, dtype, compiled=False)


def test_compiled_llama(tiny_bundle, tiny_model, tiny_adapters):
    check_against_reference(tiny_bundle, tiny_model, tiny_adapters, "float16", compiled=True)


def test_compiled_qwen3_in_bfloat16_over_two_stages(tmp_path):
    model = write_model(tmp_path / "model", **QWEN3)
    adapters = {
        "wide": write_adapter(tmp_path / "wide", model, rank=13),
        "thin": write_adapter(tmp_path / "thin", model, 1, rank=1, modules=["v_proj"], gain=1),
    }
    bundle = build_bundle(tmp_path / "a bundle", model, adapters, dtype="bfloat16", pp_size=2)
    check_against_reference(bundle, model, adapters, "bfloat16", compiled=True)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"architecture": "GemmaForCausalLM"}, "the architecture GemmaForCausalLM"),
        ({"rotary_scaling": {"type": "longrope"}}, "longrope RoPE"),
        ({"quantization": {"quant_algo": "FP8"}}, "quantized weights"),
        ({"mapping": None}, "not a TensorRT-LLM checkpoint"),
        ({"intermediate_size": 128}, "calls for torch.float16 [64, 64]"),
        ({"num_hidden_layers": 1}, "holds transformer.layers.1."),
    ],
)
def test_a_checkpoint_that_cannot_be_run_faithfully_is_refused(
    tmp_path, tiny_model, changes, reason
):
    bundle = build_bundle(tmp_path, tiny_model, compiled=False)
    path = bundle.engine_dir / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert reason in EmbeddedRuntime("python", False).run(bundle, [], tmp_path, 600).failure
