import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from enginesmith.gate.reference import model as module
from enginesmith.gate.reference.model import ReferenceFailure, ReferenceModel
from enginesmith.gate.reference.scores import Continuation, Fault, Precision
from tests.drills.faults import edited_config
from tests.support.models import FIXTURES

CONTINUATIONS = [
    Continuation("tone", (1, 17, 42), (9, 8, 7, 6), (2, 3)),
    Continuation("tone", (1, 5, 6), (30, 31, 32, 33)),
    Continuation(None, (1, 5), (30,)),
]


@pytest.fixture
def reference(tiny_model, tiny_adapters, tmp_path):
    return ReferenceModel(tiny_model, tiny_adapters, (), tmp_path / "offload")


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
    fresh = regrets(ReferenceModel(tiny_model, tiny_adapters, (), tmp_path).score(CONTINUATIONS))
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
    suspected = ReferenceModel(FIXTURES / "models" / model, {}, (), tmp_path).setting_faults()
    assert [fault.rope for fault in suspected] == settings


@pytest.mark.filterwarnings("error:.*meta parameter")
def test_a_model_that_does_not_fit_is_offloaded(tiny_model, tiny_adapters, tmp_path):
    adapters, merged = {"tone": tiny_adapters["tone"]}, [tiny_adapters["support"]]
    memory = dict.fromkeys([*range(min(1, torch.cuda.device_count())), "cpu"], 220_000)
    roomy = ReferenceModel(tiny_model, adapters, merged, tmp_path / "unused")
    tight = ReferenceModel(tiny_model, adapters, merged, tmp_path / "offload", memory)
    for fault in (Fault(), Fault(lost_layer=1)):
        expected = regrets(roomy.score(CONTINUATIONS, fault))
        assert regrets(tight.score(CONTINUATIONS, fault)) == pytest.approx(expected, abs=1e-4)
    noise = [
        np.concatenate(each.noise(CONTINUATIONS, Precision("bfloat16"))) for each in (roomy, tight)
    ]
    assert noise[1] == pytest.approx(noise[0], rel=0.01)
    assert any(weight.is_meta for weight in tight._model.parameters())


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
    scores = ReferenceModel(model, {"tone": adapter}, (), tmp_path / "offload").score(CONTINUATIONS)
    assert regrets(scores) == pytest.approx(regrets(reference.score(CONTINUATIONS)))


def test_pickled_code_is_not_run(tiny_model, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    names = "model.safetensors", "pytorch_model.bin"
    model = as_bin(tiny_model, tmp_path / "m", *names, {"extra": Touch()})
    with pytest.raises(ReferenceFailure):
        ReferenceModel(model, {}, (), tmp_path / "offload").score(CONTINUATIONS[2:])
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_code_is_not_run(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "m")
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with edited_config(model) as config:
        config["model_type"] = "custom"
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    with pytest.raises(ReferenceFailure):
        ReferenceModel(model, {}, (), tmp_path / "offload").score(CONTINUATIONS[2:])
    assert not (tmp_path / "ran").exists()
