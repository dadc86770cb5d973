"""Every row of the tables of families, against transformers."""

import json

import pytest

from enginesmith.model.attention import context_length, older_rope_keys
from enginesmith.model.config import read_model
from enginesmith.model.families import FAMILIES, PROJECTIONS
from enginesmith.model.fields import Fields
from enginesmith.model.other_families import OTHER_FAMILIES
from enginesmith.toolchains.trtllm.architectures import ARCHITECTURES
from tests.support.edits import changed_copy

pytestmark = pytest.mark.integration

# What a terse config must still state, under any family's names.
SIZES = {
    *("model_type", "vocab_size", "hidden_size", "n_embd", "d_model", "intermediate_size"),
    *("num_hidden_layers", "n_layer", "n_layers", "num_attention_heads", "n_head", "n_heads"),
    *("num_experts", "num_local_experts", "n_routed_experts", "moe_intermediate_size"),
}
CHANGES = {
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 10000}},
    "falcon": {"new_decoder_architecture": True, "num_attention_heads": 8, "num_kv_heads": 2},
    "gemma3_text": {"sliding_window_pattern": 3},
    "mpt": {"max_seq_len": 512},
    "qwen2": {"max_window_layers": 3},
    "qwen2_moe": {"max_window_layers": 4, "mlp_only_layers": [0]},
    "qwen3": {"max_window_layers": 0},
    "qwen3_moe": {"decoder_sparse_step": 2},
}


def windows_of(config):
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if not window or window >= config.max_position_embeddings or "sliding_attention" not in kinds:
        return ()
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def write_config(folder, model_type, form):
    from transformers import AutoConfig

    default = AutoConfig.for_model(model_type)
    stated = {key: value for key, value in default.to_dict().items() if key in SIZES}
    stated |= {key: 6 for key in ("num_hidden_layers", "n_layer", "n_layers") if key in stated}
    if model_type == "nemotron":  # transformers' own default does not build
        stated["num_key_value_heads"] = 8
    if form != "terse":
        stated |= CHANGES.get(model_type, {})
        if hasattr(default, "sliding_window"):
            stated |= {"sliding_window": 100, "use_sliding_window": True}
    (folder / "config.json").write_text(json.dumps(stated))
    if form == "saved":
        AutoConfig.from_pretrained(folder).save_pretrained(folder)
    return AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("form", ["terse", "changed", "saved"])
@pytest.mark.parametrize("model_type", [*FAMILIES, *OTHER_FAMILIES])
def test_a_family_is_read_as_transformers_reads_it(tmp_path, model_type, form):
    import torch
    from transformers import AutoModelForCausalLM

    theirs = write_config(tmp_path, model_type, form)
    spec = read_model(tmp_path)

    heads = theirs.num_attention_heads
    assert (spec.hidden_size, spec.num_heads) == (theirs.hidden_size, heads)
    assert (spec.num_layers, spec.vocab_size) == (theirs.num_hidden_layers, theirs.vocab_size)
    assert spec.num_kv_heads == getattr(theirs, "num_key_value_heads", heads)
    assert spec.head_size == (getattr(theirs, "head_dim", None) or theirs.hidden_size // heads)
    assert spec.tied_embeddings == theirs.tie_word_embeddings
    context = getattr(theirs, "max_position_embeddings", getattr(theirs, "max_seq_len", 2048))
    assert spec.max_positions == context
    assert spec.layer_windows == windows_of(theirs)
    rope = getattr(theirs, "rope_parameters", {})
    assert spec.rope_base == rope.get("full_attention", rope).get("rope_theta", 10000)
    names = [name for name in ("num_experts", "num_local_experts") if hasattr(theirs, name)]
    experts = getattr(theirs, names[0]) if names else 0
    assert spec.num_experts == (
        theirs.ffn_config.moe_num_experts if model_type == "dbrx" else experts
    )
    if form != "saved":
        return
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs)
    assert spec.architecture.lower() == type(model).__name__.lower()
    assert spec.parameter_count == pytest.approx(model.num_parameters(), rel=0.02)
    modules = dict(model.named_modules())
    present = {name for name in PROJECTIONS if f"model.layers.5.{name}" in modules}
    assert set(spec.projections) <= present
    if spec.projections:
        assert present <= {*spec.projections, *spec.other_modules}


def test_every_architecture_that_tensorrt_llm_builds_has_a_row():
    rows = {family.architecture for family in (*FAMILIES.values(), *OTHER_FAMILIES.values())}
    assert ARCHITECTURES.keys() <= rows


def test_gemma_3s_two_ropes_are_given_their_older_names():
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    assert older_rope_keys(Fields({"rope_parameters": rope}, "")) == {
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "type": "linear", "factor": 8.0},
    }


def test_phi_3s_original_context_is_found_outside_its_scaling(tmp_path):
    changes = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 64}
    folder = changed_copy("models/qwen2", tmp_path / "model", model_type="phi3", **changes)
    assert read_model(folder).original_max_positions == 64


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({}, 1024),
        ({"original_max_position_embeddings": 64, "finetuned": True}, 256),
        ({"original_max_position_embeddings": 32, "factor": None}, 256),
        ({"beta_fast": 8, "beta_slow": 2, "truncate": False}, 1024),
        ({"attention_factor": 1.5}, 1024),
        ({"mscale": 0.7, "mscale_all_dim": 0.2}, 1024),
        ({"mscale": 0.7}, 1024),
    ],
)
def test_yarn_reaches_the_torch_toolchain_as_transformers_computes_it(tmp_path, settings, context):
    import torch
    from transformers import AutoConfig
    from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

    from enginesmith.checkpoint import convert_checkpoint
    from enginesmith.toolchains.embedded.config import read_config
    from enginesmith.toolchains.embedded.rope import amplitude, inverse_frequencies

    scaling = {"rope_type": "yarn", "factor": 4.0, **settings}
    model = changed_copy("models/qwen2", tmp_path / "model", rope_scaling=scaling)
    convert_checkpoint(model, tmp_path, dtype="bfloat16")
    shape, spec = read_config(tmp_path).shape, read_model(model)

    theirs = Qwen2RotaryEmbedding(AutoConfig.from_pretrained(model))
    torch.testing.assert_close(inverse_frequencies(shape), theirs.inv_freq, rtol=1e-5, atol=0)
    assert amplitude(shape) == pytest.approx(theirs.attention_scaling)
    assert shape.max_positions == context_length(spec.max_positions, spec.rope_scaling) == context
