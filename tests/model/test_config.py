import json

import pytest

from enginesmith.errors import InputError
from enginesmith.model.config import check_layout, read_model, resolve_dtype
from tests.model.test_families import windows_of
from tests.support.edits import ABSENT, changed_copy
from tests.support.models import FIXTURES

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
WINDOW = {"use_sliding_window": True, "sliding_window": 32}


@pytest.fixture
def read(tmp_path):
    return lambda name="llama-gqa", **changes: read_model(
        changed_copy(f"models/{name}", tmp_path / "model", **changes)
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama-gqa", {"rope_theta": ABSENT, "rope_parameters": {**LLAMA3, "rope_theta": 5e5}}),
        ("llama-gqa", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("llama-gqa", {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 1234}),
        ("llama-gqa", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama-gqa", {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 64}}),
        ("llama-gqa", dict.fromkeys(["rms_norm_eps", "num_key_value_heads", "rope_theta"], ABSENT)),
        ("llama-gqa", dict.fromkeys(["max_position_embeddings", "architectures"], ABSENT)),
        ("mistral", dict.fromkeys(["max_position_embeddings", "num_key_value_heads"], ABSENT)),
        ("mistral", dict.fromkeys(["max_position_embeddings", "sliding_window"], ABSENT)),
        ("mistral", {"sliding_window": None, "head_dim": None}),
        ("qwen2", {"sliding_window": 32}),
        ("qwen2", {**WINDOW, "max_window_layers": 0}),
        ("qwen2", {**WINDOW, "layer_types": ["sliding_attention"] * 2}),
        ("qwen2", {**WINDOW, "max_window_layers": 2}),
        ("qwen2", {**WINDOW, "max_window_layers": 1}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 16}}),
        ("qwen2", {"architectures": ["FSDPQwen2ForCausalLM"]}),
        ("qwen2", {"architectures": ["Qwen2Model"]}),
        ("qwen2", {"head_dim": 32}),
        ("qwen2", QWEN3),
    ],
)
def test_a_config_means_what_it_means_to_transformers(read, tmp_path, name, changes):
    from transformers import AutoConfig

    spec = read(name, **changes)

    theirs = AutoConfig.from_pretrained(tmp_path / "model")
    rope = {"rope_type": "default", **(spec.rope_scaling or {}), "rope_theta": spec.rope_base}
    assert {**rope, "type": None} == {**theirs.rope_parameters, "type": None}
    assert spec.layer_windows == windows_of(theirs)
    assert spec.head_size == (getattr(theirs, "head_dim", None) or 64 // theirs.num_attention_heads)
    assert spec.num_kv_heads == theirs.num_key_value_heads
    assert spec.max_positions == theirs.max_position_embeddings
    assert spec.norm_epsilon == theirs.rms_norm_eps
    assert spec.family == theirs.model_type.replace("ministral", "mistral")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 0.5}}, "factor = 0.5"),
        ("qwen2", {"transformers_weights": "other.safetensors"}, "Rename that file"),
        ("qwen2", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("qwen2", {"rope_scaling": {"factor": 4.0}}, "factor.*set rope_type"),
        ("qwen2", {"rope_scaling": {"type": "linear"}}, "no factor"),
        ("qwen2", {"rope_scaling": LLAMA3, "rope_parameters": {"rope_theta": 5}}, "disagrees"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ("qwen2", {"rope_scaling": LLAMA3, "original_max_position_embeddings": 64}, "means 256"),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("qwen2", {**QWEN3, "attention_bias": True}, "no bias on o_proj"),
        ("mistral", {"layer_types": ["sliding_attention"]}, "each of 2 layers"),
        ("llama-gqa", {"sliding_window": 32}, "whole context"),
        ("llama-gqa", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama-gqa", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama-gqa", {"embedding_multiplier": 12.0}, "embedding_multiplier"),
        ("llama-gqa", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "never runs"),
        ("llama-gqa", {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}, "never runs"),
        ("llama-gqa", {"num_key_value_heads": 3}, "divisor of 8"),
        ("llama-gqa", {"head_dim": 7}, "even"),
        ("llama-gqa", {"hidden_size": ABSENT}, "no hidden_size"),
        ("llama-gqa", {"hidden_size": "64"}, 'hidden_size = "64"'),
        ("llama-gqa", {"num_attention_heads": 0}, "num_attention_heads = 0"),
        ("llama-gqa", {"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ("llama-gqa", {"num_hidden_layers": True}, "num_hidden_layers = true"),
        ("llama-gqa", {"rms_norm_eps": float("nan")}, "rms_norm_eps = NaN"),
        ("llama-gqa", {"tie_word_embeddings": "false"}, "true or false"),
        (
            "llama-gqa",
            {"quantization_config": {"quant_method": "awq"}},
            r"\(awq.*remove quantization_config",
        ),
        ("llama-gqa", {"model_type": "mamba", "num_attention_heads": None}, "without attention"),
        (
            "llama-gqa",
            {"model_type": "gemma3_text", "rope_parameters": {"full_attention": {}}},
            "each kind of layer",
        ),
        ("llama-gqa", {"mapping": {"tp_size": 1}}, "TensorRT-LLM checkpoint"),
    ],
)
def test_arithmetic_that_would_be_lost_is_refused(read, name, changes, message):
    with pytest.raises(InputError, match=message):
        read(name, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LlamaForSequenceClassification"]},
        {"model_type": "phi3", "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}},
    ],
)
def test_models_for_another_converter_have_no_family(read, changes):
    spec = read(**changes)
    assert (spec.family, spec.num_layers) == (None, 4)


def test_another_architectures_sizes_are_found_under_its_own_names(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 6, "n_inner": None}
    (tmp_path / "config.json").write_text(json.dumps({**config, "vocab_size": 50257}))
    spec = read_model(tmp_path)
    assert (spec.num_layers, spec.head_size, spec.intermediate_size) == (6, 64, 3072)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    original = FIXTURES / "models/qwen2"
    text = (original / "config.json").read_text().replace("{", '{"note": "模型",', 1)
    (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert read_model(tmp_path) == read_model(original)


@pytest.mark.parametrize(
    ("stated", "asked", "expected", "warns"),
    [
        ({}, "auto", "bfloat16", False),
        ({}, "float16", "float16", True),
        ({}, "float32", "float32", False),
        ({"torch_dtype": "float32"}, "auto", "float16", True),
        ({"torch_dtype": ABSENT, "dtype": "bfloat16"}, "auto", "bfloat16", False),
        ({"torch_dtype": "float16"}, "auto", "float16", False),
        ({"torch_dtype": "float16"}, "bfloat16", "bfloat16", True),
    ],
)
def test_dtype_is_kept_by_default_and_narrowing_warns(read, stated, asked, expected, warns):
    dtype, warnings = resolve_dtype(read(**stated), asked)
    assert (dtype, bool(warnings)) == (expected, warns)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tp_size", "pp_size", "message"),
    [
        (28, 4, 8, 1, "28 attention heads. Sizes that work: 1, 2, 4.$"),
        (12, 6, 4, 1, "6 KV heads. Sizes that work: 1, 2, 3, 6, 12.$"),
        (12, 2, 3, 1, "2 KV heads. Sizes that work: 1, 2, 4, 6, 12.$"),
        (10, 10, 5, 1, "intermediate_size of 96. Sizes that work: 1, 2.$"),
        (8, 2, 0, 1, "Sizes that work: 1, 2, 4, 8.$"),
        (8, 2, 1, 3, "4 layers. Sizes that work: 1, 2, 4.$"),
    ],
)
def test_a_bad_layout_lists_the_sizes_that_work(read, heads, kv_heads, tp_size, pp_size, message):
    spec = read(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=8)
    with pytest.raises(InputError, match=message):
        check_layout(spec, tp_size, pp_size)


def test_another_architecture_keeps_its_rope_and_its_window(read):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}
    spec = read(model_type="phi3", rope_parameters=rope, sliding_window=16)
    assert (spec.rope_base, spec.rope_scaling["factor"], spec.sliding_window) == (1e6, 2.0, 16)


def test_a_window_of_only_some_layers_is_not_given_to_all(read):
    assert read(model_type="gemma2", sliding_window=16).sliding_window is None
