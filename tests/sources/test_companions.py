import json

import pytest

from enginesmith.errors import InputError
from enginesmith.sources import local_copy, source_warnings
from enginesmith.sources.companions import adapter_tokenizer_warnings, missing_tokenizer_warnings
from enginesmith.sources.files import SourceFiles
from enginesmith.sources.locations import Reference
from tests.support.edits import changed_copy
from tests.support.pipeline import planned, write_recipe


@pytest.fixture
def model(tmp_path):
    return changed_copy("models/mistral", tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken.json", "only as tekken.json"),
        ("tokenizer.model.v3", "only as tokenizer.model.v3"),
        ("adapter_config.json", "also holds an adapter"),
        ("model.safetensors.index.json", "two saves"),
        ("non_lora_trainables.bin", "non_lora_trainables.bin"),
    ],
)
def test_a_file_that_is_left_out_is_named(model, name, words):
    assert source_warnings(str(model), "model") == []
    (model / name).write_text("{}")
    [warning] = SourceFiles.open(Reference("model", str(model))).source.warnings
    assert words in warning
    assert source_warnings(str(model), "model") == [warning]


def test_tekken_beside_a_usable_tokenizer_needs_no_word(model):
    assert "no tokenizer" in missing_tokenizer_warnings(model)[0]
    for name in ("tekken.json", "tokenizer.json"):
        (model / name).write_text("{}")
    assert source_warnings(str(model), "model") == missing_tokenizer_warnings(model) == []


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer_config.json", {"eos_token": "<turn>"}, "end token (<turn>)"),
        ("special_tokens_map.json", {"eos_token": {"content": "<turn>"}}, "end token (<turn>)"),
        ("generation_config.json", {"eos_token_id": [2, 77]}, "end token id (77)"),
        ("chat_template.jinja", "other", "chat template"),
        ("tokenizer_config.json", {"eos_token": {"content": "</s>"}, "pad_token": "</s>"}, None),
        ("chat_template.jinja", "{{ messages }}\n", None),
    ],
)
def test_an_adapters_own_tokenizer_is_compared(model, tmp_path, name, content, words):
    settings = {"eos_token": "</s>", "chat_template": "{{ messages }}"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "generation_config.json").write_text('{"eos_token_id": 2}')
    adapter = changed_copy("adapters/qv-only", tmp_path / "adapter")
    (adapter / name).write_text(content if isinstance(content, str) else json.dumps(content))
    taken = SourceFiles.open(Reference("adapter", str(adapter))).small_files()
    warnings = adapter_tokenizer_warnings(taken, local_copy(str(model), "model"))
    assert [words in warning for warning in warnings] == ([True] if words else [])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model-Q4_K_M.gguf", "GGUF"),
        ("consolidated.safetensors", "Mistral's own format"),
        ("__0_0.distcp", "accelerate merge-weights"),
        ("model-00001-of-00002.safetensors", "without its index"),
    ],
)
def test_a_foreign_save_is_named(model, name, words):
    (model / "model.safetensors").rename(model / name)
    with pytest.raises(InputError, match=words):
        SourceFiles.open(Reference("model", str(model)))
    (model / "config.json").unlink()
    with pytest.raises(InputError, match=words):
        SourceFiles.open(Reference("model", str(model)))


def test_plan_gives_every_warning_about_its_sources(tmp_path):
    model = changed_copy("models/llama-gqa", tmp_path / "model")
    (model / "tekken.json").write_text("{}")
    (model / "generation_config.json").write_text('{"eos_token_id": 2}')
    adapter = changed_copy("adapters/qv-only", tmp_path / "adapter", modules_to_save=["score"])
    (adapter / "generation_config.json").write_text('{"eos_token_id": 77}')
    keys = {"adapters": {"chat": str(adapter)}, "validate": {"runtimes": ["cpp"]}}
    with planned(write_recipe(tmp_path, model, **keys)) as context:
        warnings = "\n".join(context.plan.warnings)
    for words in ("only as tekken.json", "has no tokenizer", "chat: The adapter was saved with"):
        assert words in warnings
