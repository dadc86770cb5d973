"""Packed, regenerated and merged adapters all make the change that PEFT makes."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load, save_file
from transformers import AutoModelForCausalLM

from enginesmith.checkpoint import convert_checkpoint
from enginesmith.errors import InputError
from enginesmith.lora import convert_adapter
from enginesmith.lora.modules import layer_path
from enginesmith.lora.packed import read_packed
from enginesmith.lora.spec import read_adapter
from enginesmith.model.config import read_model
from tests.support.edits import change_tensors, changed_copy, load_tensors
from tests.support.models import FIXTURES, write_model

pytestmark = pytest.mark.integration

MODEL = FIXTURES / "models/llama-gqa"
TIED = FIXTURES / "models/llama-tied-llama3rope"
QV = ["q_proj", "v_proj"]
OPTIONS = {
    "defaults": {},
    "all-linear": {"target_modules": "all-linear", "exclude_modules": ["layers.2.mlp.up_proj"]},
    "regex": {"target_modules": r".*\.[13]\..*(o|gate)_proj", "exclude_modules": r".*3\.mlp.*"},
    "layers": {"target_modules": QV, "layers_to_transform": [0, 2], "layers_pattern": "layers"},
    "layer 0": {"target_modules": [*QV, "model.layers.3.mlp.up_proj"], "layers_to_transform": 0},
    "absent module": {"target_modules": ["k_proj", "qkv_proj"]},
    "rank above a dimension": {"r": 32, "target_modules": ["k_proj", "down_proj"]},
    "rank one": {"r": 1, "lora_alpha": 0.5},
    "patterns": {
        "rank_pattern": {"layers.1.self_attn.q_proj": 2, "^model.layers.[23].*": 12},
        "alpha_pattern": {r"0\.self_attn\.v_proj": 3, "v_proj": 40, "_proj": 1000},
    },
    "rslora patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "lora_alpha": 5},
    "biases that the model lacks": {"bias": "all"},
    "bin": {"target_modules": "all-linear"},
}


def base(folder=MODEL):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def train(folder, model=MODEL, seed=0, safetensors=True, embeddings="auto", **options):
    torch.manual_seed(seed)
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    tuned = get_peft_model(base(model), config)
    for name, weight in tuned.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(folder, safe_serialization=safetensors, save_embedding_layers=embeddings)
    return folder


def peft_changes(folder):
    modules = PeftModel.from_pretrained(base(), folder).base_model.model.named_modules()
    layers = {name: layer for name, layer in modules if isinstance(layer, LoraLayer)}
    return {name: layer.get_delta_weight("default") for name, layer in layers.items()}


@pytest.mark.parametrize("case", OPTIONS)
def test_both_forms_make_pefts_change(case, tmp_path):
    adapter = train(tmp_path / "adapter", safetensors=case != "bin", **OPTIONS[case])
    model, out, expected = read_model(MODEL), tmp_path / "out", peft_changes(adapter)

    convert_adapter(adapter, out, model=model, dtype="float32")

    rows = list(read_packed(out).unpack(model))
    packed = {layer_path(layer, module): torch.tensor(b @ a) for layer, module, a, b in rows}
    torch.testing.assert_close(packed, expected)
    torch.testing.assert_close(peft_changes(out), expected)
    capacity = read_adapter(adapter, model).capacity
    assert capacity.modules == tuple(sorted({module.name for _, module, _, _ in rows}))
    assert capacity.max_rank == max(len(a) for _, _, a, _ in rows)
    # TensorRT-LLM's Python runner divides the one alpha by each tensor's own rank.
    config = json.loads((out / "adapter_config.json").read_text())
    ranks = {len(tensor) for name, tensor in load_tensors(out).items() if "lora_A" in name}
    assert ranks == {config["lora_alpha"]} == {config["r"]} == {capacity.max_rank}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_regenerated_adapter_packs_to_the_same_arrays(tmp_path, dtype):
    model, first, second = read_model(MODEL), tmp_path / "first", tmp_path / "second"
    convert_adapter(FIXTURES / "adapters/rslora", first, model=model, dtype=dtype)
    convert_adapter(first, second, model=model, dtype=dtype)
    assert {p.name: p.read_bytes() for p in first.iterdir()} == {
        p.name: p.read_bytes() for p in second.iterdir()
    }


def test_rows_follow_upstreams_order_past_ten_layers(tmp_path):
    model = write_model(tmp_path / "model", tokenizer=False, num_hidden_layers=12)
    adapter = train(tmp_path / "adapter", model, target_modules=["q_proj"])
    convert_adapter(adapter, tmp_path, model=read_model(model), dtype="float16")
    layers = np.load(tmp_path / "model.lora_config.npy")[0, :, 1]
    assert layers.tolist() == [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9]


def test_merging_gives_the_checkpoint_of_pefts_merged_model(tmp_path, monkeypatch):
    monkeypatch.setattr("enginesmith.checkpoint.writer.BLOCK_BYTES", 1000)
    adapters = [
        FIXTURES / "adapters/rank-alpha-pattern",
        train(tmp_path / "second", target_modules="all-linear", use_rslora=True),
    ]
    merged = base()
    for adapter in adapters:
        merged = PeftModel.from_pretrained(merged, adapter).merge_and_unload()
        vars(merged).pop("peft_config", None)
    merged.save_pretrained(tmp_path / "merged")

    def last_rank_of_each_stage(model, merge):
        out = tmp_path / "out"
        out.mkdir()
        convert_checkpoint(model, out, dtype="float32", tp_size=4, pp_size=2, merge=merge)
        ranks = [load((out / f"rank{rank}.safetensors").read_bytes()) for rank in (3, 7)]
        shutil.rmtree(out)
        return ranks

    torch.testing.assert_close(
        last_rank_of_each_stage(MODEL, adapters), last_rank_of_each_stage(tmp_path / "merged", [])
    )


def arrays(adapter, out, model=MODEL):
    convert_adapter(adapter, out, model=read_model(model), dtype="float16", base=lambda: model)
    return {path.name: path.read_bytes() for path in out.iterdir()}


RENAMINGS = {
    "torch.compile": lambda name: f"_orig_mod.{name}",
    "compiled inside": lambda name: name.replace("model.model.", "model._orig_mod.model.", 1),
    "DDP": lambda name: f"module.{name}",
    "FSDP": lambda name: name.replace(".self_attn", "._fsdp_wrapped_module.self_attn"),
    "state dict": lambda name: name.replace(".weight", ".default.weight"),
    "no prefix": lambda name: name.removeprefix("base_model.model."),
}


def renamed_adapter(folder, case):
    adapter = changed_copy("adapters/qv-only", folder)
    tensors = {RENAMINGS[case](name): tensor for name, tensor in load_tensors(adapter).items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    return adapter


@pytest.mark.parametrize("case", RENAMINGS)
def test_a_trainers_names_give_the_same_arrays(tmp_path, case):
    expected = arrays(FIXTURES / "adapters/qv-only", tmp_path / "plain")
    assert arrays(renamed_adapter(tmp_path / "adapter", case), tmp_path / "out") == expected


@pytest.mark.parametrize("model", [MODEL, TIED])
def test_saved_embeddings_are_skipped_only_while_unchanged(tmp_path, model):
    saved = train(tmp_path / "saved", model, embeddings=True)
    plain = train(tmp_path / "plain", model, embeddings=False)
    assert arrays(saved, tmp_path / "a", model) == arrays(plain, tmp_path / "b", model)

    name = "base_model.model.lm_head.weight"
    head = load_tensors(saved)[name]
    head[-1, -1] += 0.01
    change_tensors(saved, {name: head})
    with pytest.raises(InputError, match=r"lm_head\.weight, which differs"):
        arrays(saved, tmp_path / "c", model)
    with pytest.raises(InputError, match=r"lm_head\.weight, which differs"):
        convert_checkpoint(model, tmp_path, dtype="float32", merge=[saved])


SHARED_PARTS = {
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens"], "alpha_pattern": {"embed_tokens": 1}},
    "tied": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    "whole": {"modules_to_save": ["lm_head", "norm", "score"]},
    "whole and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", [MODEL, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize("case", SHARED_PARTS)
def test_a_merged_adapter_may_change_what_requests_share(tmp_path, model, case):
    adapter = train(tmp_path / "adapter", model, **SHARED_PARTS[case])
    convert_checkpoint(model, tmp_path, dtype="float32", merge=[adapter])

    ours, spec = load_tensors(tmp_path), read_model(model)
    theirs = PeftModel.from_pretrained(base(model), adapter).base_model.model
    with torch.no_grad():
        embedding = theirs.model.embed_tokens(torch.arange(spec.vocab_size))
        head = theirs.lm_head(torch.eye(spec.hidden_size)).T
        norm = theirs.model.norm(torch.ones(spec.hidden_size))
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(ours["transformer.vocab_embedding.weight"], embedding, **close)
    torch.testing.assert_close(ours["lm_head.weight"], head, **close)
    torch.testing.assert_close(ours["transformer.ln_f.weight"], norm, **close)
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    with pytest.raises(InputError, match="merge: true"):
        read_adapter(adapter, spec)
