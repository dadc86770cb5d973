"""The `triton` and `openai` runtimes, and setting their server up."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginesmith.engine.runtime import Bundle, Message, Request
from enginesmith.errors import StageError
from enginesmith.model.tokens import load_tokens
from enginesmith.serving import installation
from enginesmith.serving.repository import write_template
from enginesmith.serving.runtime import OpenAIRuntime, TritonRuntime
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from tests.gate.support import Gate, causes
from tests.support.engines import build_bundle
from tests.support.models import write_model
from tests.support.serving import set_parameter

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("triton_wheel")]

PROMPT = (1, 68, 69, 70)


def request(id_, **fields):
    return Request(**{"id": id_, "prompt_ids": PROMPT, "max_new_tokens": 4} | fields)


def outcomes(recording):
    assert recording.failure is None, recording.log
    return [(a.id, a.prompt_ids, a.output_ids, a.finish_reason) for a in recording.answers]


@pytest.fixture
def editable(tiny_bundle, tmp_path):
    bundle = Bundle(shutil.copytree(tiny_bundle.root, tmp_path / "bundle"))
    write_template(bundle, ServingSettings(), bundle.triton_template_dir)
    return bundle


@pytest.mark.parametrize("runtime", [TritonRuntime(), OpenAIRuntime()], ids=lambda r: r.name)
def test_it_records_what_the_engine_answers_without_triton(runtime, tiny_bundle, tmp_path):
    text = "user: a<|end|>assistant:"
    ids = load_tokens(tiny_bundle.tokenizer_dir).tokenizer.encode(text)
    messages = [Message(role="user", content="a")]
    batches = [
        [request("text", text="abc", end_ids=(2, 3)), request("adapter", adapter="tone")],
        [request("one", prompt_ids=(5,), max_new_tokens=1), request("end", end_ids=range(260))],
        [request("chat", prompt_ids=ids, text=text, messages=messages, end_ids=(2, 3))],
    ]
    direct = EmbeddedRuntime("cpp", True).run(tiny_bundle, batches, tmp_path, 600)
    too_long = [request("long", max_new_tokens=999)]
    served = runtime.run(tiny_bundle, [too_long, *batches], tmp_path, 600)
    assert outcomes(served)[1:] == outcomes(direct)
    for answer, wanted in zip(served.answers[1:], direct.answers, strict=True):
        assert answer.log_probs == pytest.approx(wanted.log_probs, abs=0.02)
    assert "max_tokens 999 = 1003" in served.answers[0].error
    assert not tiny_bundle.triton_template_dir.exists()


def test_it_reports_the_ids_that_the_repository_really_made(editable, tmp_path):
    set_parameter(editable.triton_template_dir, "preprocessing", "add_special_tokens", "false")
    recording = TritonRuntime().run(editable, [[request("a", text="abc")]], tmp_path, 600)
    assert recording.answers[0].prompt_ids == PROMPT[1:]


def test_the_gate_blocks_a_wrong_chat_template(editable, tiny_model, tmp_path):
    config = json.loads((path := editable.tokenizer_dir / "tokenizer_config.json").read_text())
    config["chat_template"] = config["chat_template"].replace("assistant:", "bot:")
    path.write_text(json.dumps(config))
    report = Gate(editable, tiny_model, tmp_path)(OpenAIRuntime())
    assert causes(report, "openai") == ["other_chat_template"]


def test_the_gate_blocks_a_wrong_stop_rule(editable, tiny_model, tmp_path):
    """Its engine model also refuses log-probabilities, as those published earlier do."""
    original = shutil.copytree(tiny_model, tmp_path / "original")
    unknown_to_release = {"eos_token_id": [2, 3, *range(250, 260)]}
    (original / "generation_config.json").write_text(json.dumps(unknown_to_release))
    engine_model = next(editable.triton_template_dir.rglob("embedded_engine.py"))
    engine_model.write_text(engine_model.read_text().replace('    "return_log_probs",\n', ""))
    assert causes(Gate(editable, original, tmp_path)(OpenAIRuntime()), "openai") == ["wrong_eos"]


def test_an_unfilled_value_stops_the_server_and_is_named(editable, tmp_path):
    set_parameter(editable.triton_template_dir, "preprocessing", "add_special_tokens", "${add}")
    recording = TritonRuntime().run(editable, [[request("a")]], tmp_path, 600)
    assert "add_special_tokens" in recording.failure
    assert "failed to load 'preprocessing'" in recording.log


def test_a_slow_start_is_recorded(editable, tmp_path):
    assert "within 0.2 s" in TritonRuntime().run(editable, [[request("a")]], tmp_path, 0.2).failure


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    model = write_model(tmp_path / "model", tokenizer=False)
    bundle = build_bundle(tmp_path / "bundle", model)
    batch = [request("ids"), request("text", text="abc")]
    ids, text = TritonRuntime().run(bundle, [batch], tmp_path, 600).answers
    assert (ids.prompt_ids, len(ids.output_ids)) == (PROMPT, 4)
    assert "no tokenizer" in text.error


def test_callers_share_one_installation_and_a_failed_one_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINESMITH_TOOLS", str(tmp_path / "tools"))
    with monkeypatch.context() as offline:
        for name, value in [("NO_INDEX", "1"), ("FIND_LINKS", str(tmp_path))]:
            offline.setenv(f"PIP_{name}", value)
        with pytest.raises(StageError, match=r"nvidia-pytriton.*package index"):
            installation.install_triton()
    assert [path.suffix for path in (tmp_path / "tools").iterdir()] == [".lock"]

    filled = []
    monkeypatch.setattr(installation, "_install", filled.append)
    with ThreadPoolExecutor(4) as threads:
        folders = set(threads.map(lambda _: installation.install_triton(), range(4)))
    assert len(folders) == len(filled) == 1
