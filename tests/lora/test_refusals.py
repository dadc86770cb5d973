import pytest
import torch

from enginesmith.checkpoint import convert_checkpoint
from enginesmith.errors import InputError
from enginesmith.lora import check_adapter_tensors, convert_adapter
from enginesmith.lora.packed import WEIGHTS_FILE, read_packed
from enginesmith.lora.spec import read_adapter
from enginesmith.model.config import read_model
from tests.support.edits import ABSENT, change_tensors, changed_copy
from tests.support.models import FIXTURES

MODEL = read_model(FIXTURES / "models/llama-gqa")
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def adapter(tmp_path):
    return lambda **changes: changed_copy("adapters/qv-only", tmp_path / "adapter", **changes)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [3]),
        ("lora_bias", True),
        ("layer_replication", [[0, 4], [2, 4]]),
        ("alora_invocation_tokens", [5]),
        ("use_some_later_variant", True),
        ("arrow_config", {"top_k": 2}),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("init_lora_weights", "loftq"),
        ("target_modules", ["q_proj", "embed_tokens"]),
        ("target_modules", ".*(q_proj|lm_head)"),
        ("target_modules", ["c_attn"]),
        ("target_modules", "(q_proj"),
        ("target_modules", 7),
        ("layers_to_transform", ["0"]),
        ("r", 0),
        ("r", "8"),
        ("lora_alpha", float("inf")),
        ("alpha_pattern", {"q_proj": "4"}),
        ("rank_pattern", ["q_proj"]),
        ("use_rslora", "false"),
    ],
)
def test_what_the_arrays_cannot_hold_is_refused_from_the_config(adapter, field, value):
    with pytest.raises(InputError, match=field):
        read_adapter(adapter(**{field: value}), MODEL)


def test_trained_biases_are_refused_where_the_model_has_them(adapter):
    with pytest.raises(InputError, match="base model's biases"):
        read_adapter(adapter(bias="lora_only"), read_model(FIXTURES / "models/qwen2"))


def test_phi_3_takes_the_targets_that_it_has_but_no_fused_one(adapter, tmp_path):
    phi = read_model(changed_copy("models/llama-gqa", tmp_path / "phi", model_type="phi3"))
    seven = FIXTURES / "adapters/all-seven"
    assert read_adapter(seven, phi).capacity.modules == ("attn_dense", "mlp_4h_to_h")
    with pytest.raises(InputError, match=r"qkv_proj, a fused module.*merge_and_unload"):
        read_adapter(adapter(target_modules="all-linear"), phi)


def test_an_unknown_field_is_ignored_with_a_warning(adapter):
    [warning] = read_adapter(adapter(trained_by="us", enable_lora=None), MODEL).warnings
    assert "trained_by" in warning


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector.*would drop"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(130, 64)}, "tokens were added"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(0)}, "empty.*ZeRO-3"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(256)}, "FSDP.*full state dict"),
        ({}, {f"{Q}.lora_A.default.weight": torch.ones(8, 64)}, "name the same tensor"),
        ({"lora_parameters": {"rank": 8}}, {}, "MLX"),
        ({}, {f"{Q}.lora_B.weight": ABSENT}, "missing.*lora_B"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(64, 8)}, r"\[64, 8\], not \[8, 64\]"),
        ({"r": 4}, {}, r"\[8, 64\], not \[4, 64\]"),
        ({"target_modules": ["q_proj"]}, {}, "v_proj.*would drop"),
        ({"target_modules": "all-linear"}, {}, "missing.*down_proj"),
    ],
)
def test_tensors_must_be_those_of_the_config(adapter, config, tensors, message):
    with pytest.raises(InputError, match=message):
        check_adapter_tensors(change_tensors(adapter(**config), tensors), MODEL)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 2}, r"layers\.2.*would drop"),
        ({"num_layers": 5}, r"missing.*layers\.4"),
        ({"num_kv_heads": 4}, r"v_proj.*\[16, 8\], not \[32, 8\]"),
    ],
)
def test_an_adapter_for_another_model_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        check_adapter_tensors(FIXTURES / "adapters/qv-only", MODEL.model_copy(update=changes))


@pytest.mark.parametrize(("value", "message"), [(6e4, "overflows"), (float("nan"), "non-finite")])
def test_bad_values_are_refused_packed_or_merged(adapter, tmp_path, value, message):
    changes = {f"{Q}.lora_A.weight": torch.ones(8, 64)}
    changes[f"{Q}.lora_B.weight"] = torch.full((64, 8), value)
    folder = change_tensors(adapter(lora_alpha=16), changes)
    with pytest.raises(InputError, match=f"q_proj.lora_B, scaled, .*{message}"):
        convert_adapter(folder, tmp_path / "out", model=MODEL, dtype="float16")
    with pytest.raises(InputError, match=f"q_proj.weight, with the adapter merged in, .*{message}"):
        convert_checkpoint(FIXTURES / "models/llama-gqa", tmp_path, dtype="float16", merge=[folder])


def test_truncated_arrays_are_refused(adapter, tmp_path):
    convert_adapter(adapter(), tmp_path, model=MODEL, dtype="float16")
    (tmp_path / WEIGHTS_FILE).write_bytes((tmp_path / WEIGHTS_FILE).read_bytes()[:-2])
    with pytest.raises(InputError, match="no intact packed adapter"):
        read_packed(tmp_path)
