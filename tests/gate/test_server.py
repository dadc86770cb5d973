"""`enginesmith validate --url`, on real llama.cpp and on mocks of the servers that cannot run."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from typer.testing import CliRunner

from enginesmith.cli.validate import app
from enginesmith.engine.openai_client import Refusal
from enginesmith.engine.runtime import Message, Request
from enginesmith.errors import InputError, StageError
from enginesmith.gate.server.dialect import find_context, negotiate
from tests.gate import mock_servers as mocks
from tests.support import llama_cpp
from tests.support.llama_cpp import llama_server
from tests.support.models import CHAT_TEMPLATE, FIXTURES, write_model

SMALL = ["--max-new-tokens", 10, "--long-generation-tokens", 16, "--long-prompt-tokens", 300]
OTHER_TEMPLATE = CHAT_TEMPLATE.replace("assistant:", "the assistant says:")
KEY = "sk-test-0123456789"


def validate(url, model, *options):
    arguments = ["--url", url, "--model", model, "--json", *SMALL, *options]
    outcome = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    report = json.loads(outcome.stdout)
    assert outcome.exit_code == (0 if report["passed"] else 1)
    return report


def findings(report):
    return report["runtimes"]["openai"]["findings"]


def causes(report):
    return [found["cause"] for found in findings(report)]


def groups(report):
    return {group["name"]: group for group in report["runtimes"]["openai"]["groups"]}


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_model, tiny_adapters):
    folder = tmp_path_factory.mktemp("gguf")
    llama_cpp.write_adapter_gguf(folder / "tone.gguf", tiny_adapters["tone"], tiny_model)
    for kind in ("F16", "Q4_0"):
        llama_cpp.write_gguf(folder / f"{kind}.gguf", tiny_model, kind)
    return folder


@pytest.mark.integration
class TestLlamaCpp:
    def test_a_healthy_server_passes_and_its_key_stays_out_of_the_report(
        self, files, tiny_model, tiny_adapters, monkeypatch
    ):
        monkeypatch.setenv("ENGINESMITH_API_KEY", KEY)
        flags = ["--lora", files / "tone.gguf", "--api-key", KEY]
        with llama_server(files / "F16.gguf", *flags) as url:
            report = validate(url, tiny_model, "--adapter", f"tone={tiny_adapters['tone']}")
        assert findings(report) == []
        assert report["passed"]
        assert list(groups(report)) == ["base", "adapter tone", "mixed batch"]
        assert all(each["measurement"]["log_prob_error"] < 1.5 for each in groups(report).values())
        written = [path for path in Path(report["report"]).parent.rglob("*") if path.is_file()]
        assert len(written) >= 3
        assert not any(KEY in path.read_text(encoding="utf-8") for path in written)

    @pytest.mark.parametrize(
        ("flags", "cause"),
        [
            (["--override-kv", "tokenizer.ggml.add_bos_token=bool:false"], "bos_missing"),
            (["--chat-template", "chatml"], "other_chat_template"),
        ],
    )
    def test_a_wrong_prompt_is_named(self, files, tiny_model, flags, cause):
        with llama_server(files / "F16.gguf", *flags) as url:
            assert causes(validate(url, tiny_model)) == [cause]

    def test_the_scale_that_it_was_started_with_is_on_trial(self, files, tiny_model, tiny_adapters):
        with llama_server(files / "F16.gguf", "--lora-scaled", f"{files / 'tone.gguf'}:0.5") as url:
            named = [f"--adapter={name}={folder}" for name, folder in tiny_adapters.items()]
            found = groups(validate(url, tiny_model, *named))
        assert found["base"]["finding"] is None
        assert found["adapter tone"]["finding"]["cause"] == "adapter_scale"
        assert "The server has: tone" in found["adapter support"]["finding"]["evidence"]

    def test_at_4_bits_the_verdict_is_as_tight_as_the_checkpoint_allows(self, files, tiny_model):
        with llama_server(files / "Q4_0.gguf") as url:
            loose = validate(url, tiny_model)
            tight = validate(url, tiny_model, "--checkpoint", files / "Q4_0.gguf")
        assert (findings(loose), findings(tight)) == ([], [])
        assert any("proves little" in note for note in loose["notes"])
        assert 0 < tight["quantization"]["loss"]["kl_divergence"] < 1
        floors = [groups(each)["base"]["measurement"]["noise_floor"] for each in (loose, tight)]
        assert floors[0] > 5 * floors[1]

    def test_a_4_bit_cache_is_told_apart_although_heads_are_rotated_first(self, tmp_path):
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
        model = write_model(tmp_path / "model", hidden_size=128, **heads)
        file = llama_cpp.write_gguf(tmp_path / "F16.gguf", model)
        with llama_server(file, "-ctk", "q4_0", "-ctv", "q4_0", "-fa", "on") as url:
            assert causes(validate(url, model)) == ["kv_cache_quantized"]

    def test_a_lost_block_is_located_at_4_bits(self, files, tiny_model, tmp_path):
        name, config = "model.layers.1.mlp.down_proj.weight", tiny_model / "config.json"
        weight = llama_cpp.read_weights(tiny_model / "model.safetensors")[name]
        damaged, zeroed = tmp_path / "damaged.gguf", {name: 0 * weight}
        llama_cpp.changed_copy(files / "Q4_0.gguf", damaged, zeroed, json.loads(config.read_text()))
        with llama_server(damaged) as url:
            for checkpoint, cause in ((files / "Q4_0.gguf", "wrong_block"), (damaged, None)):
                (found,) = findings(validate(url, tiny_model, "--checkpoint", checkpoint))
                assert found["cause"] == (cause or "checkpoint_differs")
                assert (found["layer"], found["block"]) == (1, "mlp")


@pytest.mark.integration
class TestOtherServers:
    @pytest.mark.parametrize("kind", [mocks.Vllm, mocks.Sglang, mocks.Trtllm12])
    def test_a_healthy_one_passes_with_its_adapter(self, kind, tiny_model, tiny_adapters):
        with mocks.serving(kind(tiny_model, tiny_adapters)) as url:
            report = validate(url, tiny_model, "--adapter", f"tone={tiny_adapters['tone']}")
        assert findings(report) == []
        assert report["passed"]

    @pytest.mark.parametrize("kind", [mocks.Plain, mocks.Trtllm016, mocks.ThinkingVllm])
    def test_a_healthy_one_passes_on_text_alone(self, kind, tiny_model):
        with mocks.serving(kind(tiny_model)) as url:
            report = validate(url, tiny_model)
        assert findings(report) == []
        assert groups(report)["base"]["measurement"]["tokens"] > 40
        assert any("came as text" in note for note in report["notes"])

    def test_other_weights_are_caught_on_text_alone(self, tiny_model, tmp_path):
        with mocks.serving(mocks.Trtllm016(write_model(tmp_path / "other", seed=5))) as url:
            report = validate(url, tiny_model)
        assert report["verdict"] == "wrong"
        assert any("--quantization" in note for note in report["notes"])

    def test_answers_with_no_text_do_not_pass_for_want_of_tokens(self, tiny_model):
        class OnlyPadding(mocks.Plain):
            def add_ids(self, body, reply, prompt, ids):
                reply["choices"] = [{"text": "", "message": {}, "finish_reason": "length"}]
                reply["usage"]["completion_tokens"] = body["max_tokens"]

        with mocks.serving(OnlyPadding(tiny_model)) as url:
            assert validate(url, tiny_model)["verdict"] == "wrong"

    def test_an_adapter_that_is_silently_ignored_is_named(self, tiny_model, tiny_adapters):
        with mocks.serving(mocks.Sglang(tiny_model)) as url:
            report = validate(url, tiny_model, "--adapter", f"tone={tiny_adapters['tone']}")
        assert causes(report)[0] == "adapter_not_applied"

    def test_a_count_of_tokens_gives_a_wrong_prompt_away(self, tiny_model):
        doubling = mocks.Trtllm016(tiny_model)
        doubling.adds_bos_to_chat = True
        retemplated = mocks.Trtllm12(tiny_model, template=OTHER_TEMPLATE)
        for mock, cause in ((doubling, "bos_doubled"), (retemplated, "other_chat_template")):
            with mocks.serving(mock) as url:
                assert causes(validate(url, tiny_model)) == [cause]

    def test_another_date_in_the_template_is_no_fault(self, tiny_model, tmp_path):
        dated = CHAT_TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}26 Jul 2024 ")
        model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
        (model / "chat_template.jinja").write_text(dated)
        with mocks.serving(mocks.Vllm(model, template=dated.replace("26 Jul", "3 Mar"))) as url:
            assert findings(validate(url, model)) == []

    def test_a_chat_whose_template_writes_no_bos_may_get_one(self, tiny_model, tmp_path):
        model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
        (model / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("{{ bos_token }}", ""))
        mock = mocks.Vllm(model)
        for mock.adds_bos_to_chat in (False, True):
            with mocks.serving(mock) as url:
                report = validate(url, model)
            assert report["passed"]
            assert any("such as BOS" in note for note in report["notes"]) == mock.adds_bos_to_chat

    def test_text_that_no_tokenizer_can_read_is_not_a_pass(self, tmp_path):
        class OnlyText(mocks.Plain):
            def complete(self, body):
                return {"choices": [{"text": "anything", "finish_reason": "length"}]}

        model = write_model(tmp_path / "model", tokenizer=False)
        with mocks.serving(OnlyText(model)) as url:
            report = validate(url, model, "--max-kl-divergence", 0.1)
        assert (report["verdict"], causes(report)) == ("could_not_run", ["no_tokens"])
        assert any("max_kl_divergence was not applied" in note for note in report["notes"])

    def test_what_is_meant_for_openai_is_not_sent(self, tiny_model, monkeypatch):
        for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, "private")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nauthorization: private")
        mock = mocks.Vllm(tiny_model, key=KEY)
        with mocks.serving(mock) as url, pytest.raises(InputError, match="401"):
            validate(url, tiny_model)
        assert "private" not in str(mock.headers)

    def test_a_refused_key_is_not_repeated(self, tiny_model, monkeypatch):
        monkeypatch.setenv("ENGINESMITH_API_KEY", "short")
        with mocks.serving(mocks.Vllm(tiny_model, key=KEY)) as url:
            with pytest.raises(InputError, match=r"401.*\n.*ENGINESMITH_API_KEY") as refused:
                validate(url, tiny_model)
            assert "short" not in str(refused.value)
            monkeypatch.setenv("ENGINESMITH_API_KEY", f"{KEY}\n")
            with pytest.raises(InputError, match=r"no model 'serve'. Did you mean 'served'"):
                validate(url, tiny_model, "--served-model", "serve")

    def test_a_port_with_no_server_is_said_to_be_one(self, tiny_model):
        with socket.socket() as unheard:
            unheard.bind(("127.0.0.1", 0))
            with pytest.raises(StageError, match="Check that a server is running"):
                validate(f"http://127.0.0.1:{unheard.getsockname()[1]}/v1", tiny_model)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either an engine's folder or --url"),
        (["engine", "--url", "URL/v1"], "either"),
        (["engine", "--dtype", "float16"], "goes with --url"),
        (["--url", "URL"], "end in /v1"),
        (["--url", "127.0.0.1/v1"], "start with http"),
        (["--url", "URL:x/v1"], "start with http"),
        (["--url", "URL/v1?key=1"], "password or a query"),
        (["--url", "URL/v1", "--runtime", "cpp"], "--runtime"),
        (["--url", "URL/v1", "--dtype", "bflaot16"], "Did you mean 'bfloat16'"),
        (["--url", "URL/v1", "--checkpoint", __file__], "as a GGUF file"),
        (["--url", "URL/v1", "--suite", "none"], "would check nothing"),
    ],
)
def test_bad_input_is_refused_before_any_request(arguments, words):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        command = [each.replace("URL", url) for each in arguments]
        command += ["--model", str(FIXTURES / "models/llama-gqa")]
        with pytest.raises(InputError, match=words):
            CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.mark.parametrize(("status", "words"), [(429, "busy"), (503, "busy"), (500, "on a chat")])
def test_a_failing_server_is_not_taken_for_one_with_fewer_features(status, words):
    def send(*_):
        raise Refusal("no", status)

    messages = (Message(role="user", content="Hi"),)
    chat = Request(id="probe", prompt_ids=(1,), messages=messages, max_new_tokens=1)
    with pytest.raises(StageError, match=words):
        negotiate(send, chat, "vLLM")
    if words == "busy":
        with pytest.raises(StageError, match=words):
            find_context(send, lambda _: chat, {}, 256)
