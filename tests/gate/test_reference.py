import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from enginesmith.gate.reference import model as module
from enginesmith.gate.reference.layers import LayeredModel
from enginesmith.gate.reference.model import ReferenceFailure, ReferenceModel
from enginesmith.gate.reference.scores import Continuation, Fault, Precision
from tests.drills.faults import edited_config
from tests.support.models import FIXTURES

pytestmark = pytest.mark.integration

CONTINUATIONS = [
    Continuation("tone", (1, 17, 42), (9, 8, 7, 6), (2, 3)),
    Continuation("tone", (1, 5, 6), (30, 31, 32, 33)),
    Continuation(None, (1, 5), (30,)),
]


@pytest.fixture
def reference(tiny_model, tiny_adapters, tmp_path):
    return ReferenceModel(tiny_model, tiny_adapters)


def regrets(scores):
    return np.concatenate([score.regrets for score in scores])


def test_regret_is_the_best_logit_minus_the_chosen_one(reference, tiny_model, tiny_adapters):
    base = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with torch.no_grad():
        model = PeftModel.from_pretrained(base, tiny_adapters["tone"])
        logits = model(torch.tensor([[1, 17, 42, 9, 8, 7, 6]])).logits[0, 2:]
    chosen = [*(logits[at, id_] for at, id_ in enumerate((9, 8, 7, 6))), logits[4, 2:4].max()]
    expected = logits.max(dim=1).values - torch.stack(chosen)
    assert reference.score(CONTINUATIONS)[0].regrets == pytest.approx(expected.numpy(), abs=1e-4)


def test_the_same_tokens_are_scored_once_and_survive_a_release(reference, monkeypatch):
    whole = reference.score(CONTINUATIONS)
    reference.release()
    monkeypatch.delattr(module, "load_original")
    head, again = reference.score([CONTINUATIONS[0].head(2), CONTINUATIONS[2]])
    assert head.regrets.tolist() == whole[0].regrets[:2].tolist()
    assert again.regrets.tolist() == whole[2].regrets.tolist()


def test_a_suspect_leaves_no_trace(reference, tiny_model, tiny_adapters, tmp_path):
    fault = Fault(scale=3, slicing="0.16", tp_size=2, rope="scaling and base")
    suspected = regrets(reference.score(CONTINUATIONS, fault))
    fresh = regrets(ReferenceModel(tiny_model, tiny_adapters).score(CONTINUATIONS))
    assert regrets(reference.score(CONTINUATIONS)).tolist() == fresh.tolist() != suspected.tolist()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama-gqa", []),
        ("qwen2", ["base"]),
        ("llama-tied-llama3rope", ["scaling", "scaling and base"]),
    ],
)
def test_only_rope_settings_that_the_model_has_are_suspected(model, settings, tmp_path):
    suspected = ReferenceModel(FIXTURES / "models" / model, {}).setting_faults()
    assert [fault.rope for fault in suspected] == settings


def test_weights_stay_in_their_stored_dtype_and_score_as_in_float32(tiny_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16).save_pretrained(tmp_path)
    with edited_config(tmp_path) as config:
        config["dtype"] = "float32"
    reference = ReferenceModel(tmp_path, {})
    (logits,) = reference.logits([Continuation(None, (1, 5, 9), (30, 31))])
    wide = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert torch.allclose(logits, wide(torch.tensor([[1, 5, 9, 30]])).logits[0, 2:], atol=1e-5)
    matrices = {each.dtype for each in reference._model.model.parameters() if each.ndim == 2}
    assert matrices == {torch.bfloat16}


@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text", "mixtral", "gpt2", "phi3", "gpt_neox"])
def test_other_families_run_layer_by_layer_as_they_do_whole(kind, tmp_path):
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 12}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **sizes, **heads, **ids, sliding_window=4)
    config.initializer_range = 0.2
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    whole = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="eager"
    )
    reference, answer = ReferenceModel(tmp_path, {}), Continuation(None, (*range(1, 9),), (30, 31))
    expected = whole(torch.tensor([[*range(1, 9), 30]])).logits[0, 7:]
    assert torch.allclose(reference.logits([answer])[0], expected, atol=1e-4)
    assert {name for _, name in reference.sensitivities({answer: np.ones(2)})[0]} >= {
        "attention",
        "mlp",
    }


def test_a_sensitivity_is_the_slope_of_the_log_probabilities(reference):
    answer, weights = Continuation("tone", (5, 7), (30, 31, 32, 33)), np.array([1, -2, 3, 5.0])

    def total(scale):
        (score,) = reference.score([answer], Fault(block=(1, "mlp"), block_scale=scale))
        return score.log_probs @ weights

    (slopes,) = reference.sensitivities({answer: weights})
    assert slopes[1, "mlp"].sum() == pytest.approx((total(1.05) - total(0.95)) / 0.1, rel=0.02)


def test_sums_that_are_asked_for_together_get_the_slopes_that_each_gets_alone(
    tiny_model, tiny_adapters
):
    shared, first, second = (Continuation("tone", (5, 7), (30, 31, id_)) for id_ in (32, 33, 34))
    sums = [
        {shared: np.array([1, -2, 3.0]), first: np.array([2, 1, 1.0])},
        {second: np.array([-1, 1, 4.0]), shared: np.array([5, 0, 1.0])},
    ]
    together = ReferenceModel(tiny_model, tiny_adapters).sensitivities(*sums)
    for weights, found in zip(sums, together, strict=True):
        (alone,) = ReferenceModel(tiny_model, tiny_adapters).sensitivities(weights)
        assert found.keys() == alone.keys()
        for part, slopes in alone.items():
            assert np.sort(found[part]) == pytest.approx(np.sort(slopes), abs=1e-3)


def test_many_passes_widen_each_layer_once(reference, monkeypatch):
    widened, widen = [], LayeredModel.widened

    def counting(self, module, skip=None):
        widened.append(module)
        return widen(self, module, skip)

    monkeypatch.setattr(LayeredModel, "widened", counting)
    reference.score_with_rounding(CONTINUATIONS, Precision("bfloat16"))
    assert [widened.count(layer) for layer in reference._model.layers] == [1, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_that_does_not_fit_on_the_gpu_scores_the_same(reference, tiny_model, tiny_adapters):
    tight = ReferenceModel(tiny_model, tiny_adapters, free_bytes={0: 1})
    expected = regrets(reference.score(CONTINUATIONS))
    assert regrets(tight.score(CONTINUATIONS)) == pytest.approx(expected, abs=1e-4)
    assert not tight.fits_on_gpus()


def test_a_gpu_whose_driver_is_too_old_is_left_alone(reference, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert len(reference.score(CONTINUATIONS)) == 3


def test_each_adapter_is_loaded_into_a_bare_model(reference):
    assert reference.adapter_shape("tone").layers == (0, 1)
    assert not any("lora" in name for name, _ in reference._model.model.named_modules())


def as_bin(folder, copy, name, new_name, extra=None):
    shutil.copytree(folder, copy)
    torch.save(load_file(copy / name) | (extra or {}), copy / new_name)
    (copy / name).unlink()
    return copy


def test_bin_files_score_the_same(reference, tiny_model, tiny_adapters, tmp_path):
    model = as_bin(tiny_model, tmp_path / "m", "model.safetensors", "pytorch_model.bin")
    adapter = as_bin(
        tiny_adapters["tone"], tmp_path / "a", "adapter_model.safetensors", "adapter_model.bin"
    )
    scores = ReferenceModel(model, {"tone": adapter}).score(CONTINUATIONS)
    assert regrets(scores) == pytest.approx(regrets(reference.score(CONTINUATIONS)))


def test_pickled_code_is_not_run(tiny_model, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    names = "model.safetensors", "pytorch_model.bin"
    model = as_bin(tiny_model, tmp_path / "m", *names, {"extra": Touch()})
    with pytest.raises(ReferenceFailure):
        ReferenceModel(model, {}).score(CONTINUATIONS[2:])
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_code_is_not_run(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "m")
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with edited_config(model) as config:
        config["model_type"] = "custom"
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    with pytest.raises(ReferenceFailure):
        ReferenceModel(model, {}).score(CONTINUATIONS[2:])
    assert not (tmp_path / "ran").exists()
