"""Every source tensor is accounted for."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from enginesmith.checkpoint import check_tensors, convert_checkpoint
from enginesmith.errors import InputError
from enginesmith.model.weights import check_weight_files
from tests.support.edits import ABSENT, change_tensors, changed_copy, load_tensors, remove_weights
from tests.support.models import FIXTURES

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = "models/llama-tied-llama3rope"


@pytest.fixture
def model(tmp_path):
    return changed_copy("models/llama-gqa", tmp_path / "model")


@pytest.fixture
def convert(tmp_path):
    def digests(model, dtype="float16"):
        out = Path(tempfile.mkdtemp(dir=tmp_path))
        return convert_checkpoint(model, out, dtype=dtype, tp_size=2, digests=True)

    return digests


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, r"up_proj\.bias.*would drop"),
        ({"model.layers.4.input_layernorm.weight": torch.ones(64)}, r"layers\.4.*would drop"),
        ({UP: ABSENT}, f"missing '{UP}'"),
        ({HEAD: ABSENT}, f"missing '{HEAD}'.*set tie_word_embeddings"),
        ({UP: torch.ones(0)}, "empty.*ZeRO-3"),
        ({UP: torch.ones(3072)}, "FSDP"),
        (
            {UP: ABSENT, UP.replace(".weight", ".base_layer.weight"): torch.ones(96, 64)},
            "merge_and",
        ),
        (
            {UP: ABSENT, f"_orig_mod.{UP}": torch.ones(96, 64)},
            r"'_orig_mod\.', left by torch\.comp",
        ),
        ({UP: ABSENT, f"module.{UP}": torch.ones(96, 64)}, "left by DistributedDataParallel"),
        ({UP: torch.ones(64, 96)}, r"shape \[64, 96\], not \[96, 64\]"),
        (
            {EMBEDDING: torch.ones(130, 64)},
            r"shape \[130, 64\], not \[128, 64\].*vocab_size to 130",
        ),
        ({UP: torch.ones(96, 64, dtype=torch.int8)}, "int8.*already quantized"),
        ({UP: torch.ones(96, 64).to(torch.float8_e4m3fn)}, "f8_e4m3.*already quantized"),
    ],
)
def test_tensors_that_differ_from_the_config_are_refused_from_headers(model, changes, message):
    with pytest.raises(InputError, match=message):
        check_tensors(change_tensors(model, changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, r"already quantized \(gptq"),
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
    ],
)
def test_models_for_another_converter_are_refused(tmp_path, convert, changes, message):
    with pytest.raises(InputError, match=message):
        convert(changed_copy("models/llama-gqa", tmp_path / "other", **changes))


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (-65536.0, "float16", "65536, which overflows float16. Use dtype bfloat16"),
        (float("nan"), "float16", "non-finite"),
        (float("nan"), "bfloat16", "non-finite"),
        (float("-inf"), "float32", "non-finite"),
    ],
)
def test_one_bad_value_is_refused_by_name(model, convert, source, value, dtype, message):
    weight = torch.zeros(96, 64, dtype=source)
    weight[-1, -1] = value
    with pytest.raises(InputError, match=f"{UP} in model.safetensors holds {message}"):
        convert(change_tensors(model, {UP: weight}), dtype)


def test_a_value_that_rounds_down_to_float16s_largest_is_kept(model, convert):
    largest = convert(change_tensors(model, {UP: torch.full((96, 64), 65504.0)}))
    assert convert(change_tensors(model, {UP: torch.full((96, 64), 65519.0)})) == largest


def test_stored_rope_tables_change_nothing(model, convert):
    change_tensors(model, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert convert(model) == convert(FIXTURES / "models/llama-gqa")


@pytest.mark.parametrize("stored", ["both", "head", "shared"])
def test_tied_weights_may_be_stored_under_either_name(tmp_path, convert, stored):
    model = changed_copy(TIED, tmp_path / "tied")
    tensors = load_tensors(model)
    if stored == "shared":
        remove_weights(model)
        torch.save({**tensors, HEAD: tensors[EMBEDDING]}, model / "pytorch_model.bin")
    else:
        moved = {EMBEDDING: ABSENT} if stored == "head" else {}
        change_tensors(model, {HEAD: tensors[EMBEDDING], **moved})
    assert convert(model) == convert(FIXTURES / TIED)


def test_a_tied_head_that_differs_is_refused(tmp_path, convert):
    model = changed_copy(TIED, tmp_path / "tied")
    head = load_tensors(model)[EMBEDDING]
    head[-1, -1] += 1
    with pytest.raises(InputError, match="tie_word_embeddings"):
        convert(change_tensors(model, {HEAD: head}))


def test_a_full_disk_is_refused_before_writing(model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    (tmp_path / "out").mkdir()
    with pytest.raises(InputError, match="Free some space"):
        convert_checkpoint(model, tmp_path / "out", dtype="float16")
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize("rename", [lambda n: n.removeprefix("model."), lambda n: f"model.{n}"])
def test_names_that_transformers_loads_give_the_same_checkpoint(model, convert, rename):
    from transformers import AutoModelForCausalLM

    expected, tensors = convert(model), load_tensors(model)
    changes = dict.fromkeys(tensors, ABSENT) | {rename(name): t for name, t in tensors.items()}
    change_tensors(model, changes | {"v_head.summary.weight": torch.ones(1, 64)})
    loaded = AutoModelForCausalLM.from_pretrained(model).state_dict()
    torch.testing.assert_close(dict(loaded), tensors, atol=0, rtol=0)
    assert convert(model) == expected


def test_quantized_weights_are_refused_in_any_architecture(model):
    check_weight_files(change_tensors(model, {"h.0.attn.bias": torch.ones(4, dtype=torch.bool)}))
    with pytest.raises(InputError, match="already quantized"):
        check_weight_files(change_tensors(model, {UP: torch.ones(4).to(torch.float8_e4m3fn)}))
