"""The gate's reference loads every adapter that the converter takes, and computes as PEFT does."""

import pytest
import torch
from peft import PeftModel

from enginesmith.gate.reference.model import ReferenceFailure, ReferenceModel
from enginesmith.gate.reference.scores import Continuation
from tests.lora.test_against_peft import (
    MODEL,
    RENAMINGS,
    SHARED_PARTS,
    TIED,
    base,
    renamed_adapter,
    train,
)
from tests.support.edits import change_tensors
from tests.support.models import FIXTURES

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore::UserWarning")]

PROMPT = (5, 9, 17, 33)


def assert_computes_as_peft(reference, name, model, adapter):
    [logits] = reference.logits([Continuation(name, PROMPT, (1,))])
    with torch.no_grad():
        expected = PeftModel.from_pretrained(base(model), adapter)(torch.tensor([PROMPT])).logits
    torch.testing.assert_close(logits[0], expected[0, -1], atol=2e-4, rtol=2e-4)


def test_a_trainers_names_are_loaded(tmp_path):
    adapters = {case: renamed_adapter(tmp_path / case, case) for case in RENAMINGS}
    reference = ReferenceModel(MODEL, adapters)
    for case in adapters:
        assert_computes_as_peft(reference, case, MODEL, FIXTURES / "adapters/qv-only")


@pytest.mark.parametrize("model", [MODEL, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize("case", SHARED_PARTS)
def test_a_merged_adapter_changes_the_shared_parts(tmp_path, model, case):
    adapter = train(tmp_path / "adapter", model, **SHARED_PARTS[case])
    assert_computes_as_peft(ReferenceModel(model, {}, [adapter]), None, model, adapter)


def test_saved_embeddings_must_be_the_models_own(tmp_path):
    adapter = train(tmp_path / "adapter", embeddings=True)
    assert_computes_as_peft(ReferenceModel(MODEL, {"a": adapter}), "a", MODEL, adapter)
    change_tensors(adapter, {"base_model.model.lm_head.weight": torch.ones(128, 64)})
    with pytest.raises(ReferenceFailure, match=r"another lm_head\.weight"):
        assert_computes_as_peft(ReferenceModel(MODEL, {"a": adapter}), "a", MODEL, adapter)
