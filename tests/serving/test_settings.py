import json
import shutil

import pytest

from enginesmith.errors import InputError
from enginesmith.model.config import read_model
from enginesmith.serving.drafts import check_vocabularies
from enginesmith.serving.settings import ServingSettings, check_serving
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.interface import EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.models import FIXTURES

TRTLLM = ToolchainSettings(name="tensorrt_llm", version="0.16.0", gpu="A100-80GB")


def check(serving, flags=None, *, toolchain=TRTLLM, draft=False, has_tokenizer=True):
    toolchain = load_toolchain(toolchain)
    request = EngineRequest(
        model=read_model(FIXTURES / "models/llama-gqa"),
        dtype="float16",
        flags={"max_batch_size": 4, "max_seq_len": 128, **(flags or {})},
        draft_tokens=4 * draft,
    )
    arguments = ServingSettings(**serving), request, toolchain.plan(request), toolchain.target
    return check_serving(*arguments, has_draft=draft, has_tokenizer=has_tokenizer)


def test_settings_that_fit_pass_in_silence():
    assert check({}) == check({}, draft=True) == check({}, toolchain=ToolchainSettings()) == []
    assert check({"kv_cache_reuse": True}, {"use_paged_context_fmha": "enable"}) == []


@pytest.mark.parametrize(
    ("serving", "flags", "draft", "fix"),
    [
        ({"kv_cache_reuse": True}, {}, False, "use_paged_context_fmha"),
        ({"chunked_context": True}, {}, False, "use_paged_context_fmha"),
        ({}, {"kv_cache_type": "continuous"}, False, "kv_cache_type to paged"),
        ({}, {"remove_input_padding": "disable"}, False, "remove_input_padding"),
        ({"kv_cache_max_tokens": 100}, {}, False, r"below max_seq_len \(128\)"),
        ({"kv_cache_fraction": 0.9}, {}, True, "below 0.5"),
        ({"kv_cache_reuse": False}, {}, True, "Remove serving.kv_cache_reuse"),
    ],
)
def test_what_the_backend_could_not_serve_is_refused(serving, flags, draft, fix):
    with pytest.raises(InputError, match=fix):
        check(serving, flags, draft=draft)


def test_what_has_no_effect_is_warned_of():
    serving = {"kv_cache_fraction": 0.5, "cached_adapters": 2}
    warnings = "\n".join(check(serving, toolchain=ToolchainSettings(), has_tokenizer=False))
    for subject in ("kv_cache_fraction", "cached_adapters", "prompt_token_ids"):
        assert subject in warnings


def test_a_draft_must_share_the_vocabulary(tiny_model, tmp_path):
    draft = shutil.copytree(tiny_model, tmp_path / "draft")
    check_vocabularies(tiny_model, draft)

    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(
        InputError, match="2 tokens: id 68 is 'b' to the draft and 'a' to the model"
    ):
        check_vocabularies(tiny_model, draft)

    (draft / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="no readable vocabulary"):
        check_vocabularies(tiny_model, draft)

    (draft / "config.json").write_text('{"vocab_size": 300}')
    shutil.copy(tiny_model / "tokenizer.json", draft)
    with pytest.raises(
        InputError, match=r"300 tokens and the model's has 260\. Only their padding"
    ):
        check_vocabularies(tiny_model, draft)
