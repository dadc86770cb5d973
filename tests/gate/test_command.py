"""`enginesmith validate` on an engine that no pipeline published."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from enginesmith.cli.validate import app
from enginesmith.errors import InputError
from tests.gate.support import describe_engine
from tests.support.cli import enginesmith, enginesmith_json
from tests.support.models import FIXTURES, write_model

QUICK = ["--suite", "none", "--prompt", "Is the sky blue?", "--max-new-tokens", "12"]


@pytest.mark.integration
def test_a_healthy_engine_passes(tiny_bundle, tiny_model, tiny_adapters, tmp_path):
    adapter = f"tone={tiny_adapters['tone']}"
    options = ["--model", tiny_model, "--adapter", adapter, "--report", tmp_path / "my report"]
    result = enginesmith_json("validate", tiny_bundle.engine_dir, *options, *QUICK)
    assert result["passed"] is True
    found = {name: (each["passed"], each["diagnosis"]) for name, each in result["runtimes"].items()}
    assert found == {"python": (True, None), "cpp": (True, None)}
    assert list((tmp_path / "my report").glob("logs-*/cpp/cpp.log"))


@pytest.mark.integration
def test_an_engine_of_other_weights_exits_1_and_keeps_its_report(tiny_bundle, tmp_path):
    other = write_model(tmp_path / "other", seed=5)
    options = ["--model", other, "--runtime", "cpp", "--json", *QUICK]
    output = enginesmith("validate", tiny_bundle.engine_dir, *options, expect=1)
    result = json.loads(output.stdout)
    assert (result["passed"], result["runtimes"]["cpp"]["passed"]) == (False, False)
    assert "unexplained" in result["runtimes"]["cpp"]["diagnosis"]
    assert "enginesmith validate" in result["runtimes"]["cpp"]["reproduce"]
    assert "WRONG" in Path(result["report"]).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--adapter", "tone"], "NAME=DIR"),
        (["--adapter", "Tone=x"], "not a valid name"),
        (["--adapter", "a=x", "--adapter", "a=y"], "twice"),
        (["--adapter", f"a={FIXTURES / 'adapters/qv-only'}"], "built without LoRA"),
        (["--runtime", "ccp"], "Did you mean 'cpp'"),
        (["--suite", "none"], "would check nothing"),
        (["--suite", "full"], "--suite"),
        (["--max-new-tokens", "0"], "--max-new-tokens"),
        (["--prompt", "hi"], "no tokenizer"),
        (["--prompts-file", "absent.txt"], "Cannot read"),
        (["--report", __file__], "Cannot write the report"),
        (["--checkpoint", str(FIXTURES / "models/qwen2")], "not a TensorRT-LLM checkpoint"),
        (["--model", str(FIXTURES / "models/qwen2")], "vocabulary of 128"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, home, arguments, words):
    model = FIXTURES / "models/llama-gqa"
    engine = describe_engine(tmp_path, model).engine_dir
    command = [str(engine), "--model", str(model), *arguments]
    with pytest.raises(InputError, match=words):
        CliRunner().invoke(app, command, catch_exceptions=False)
    assert not (home / "reports").exists()


@pytest.mark.integration
def test_a_model_folder_is_not_an_engine():
    model = FIXTURES / "models/llama-gqa"
    assert "not an engine" in enginesmith("validate", model, "--model", model, expect=2).stderr
