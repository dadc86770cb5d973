"""The parts of the OpenAI front that need no server."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.engine.runtime import Bundle
from enginesmith.gate.prompts import PromptWriter
from enginesmith.model.tokens import load_tokens
from enginesmith.serving.front.backend import ApiError
from enginesmith.serving.front.choices import StopStrings
from enginesmith.serving.front.release import Release
from enginesmith.serving.front.requests import ChatBody, CompletionBody
from tests.support.models import CHAT_TEMPLATE, write_tokenizer

QUESTION = {"role": "user", "content": "Hi"}


def chat(**fields):
    return ChatBody.parse(json.dumps({"model": "m", "messages": [QUESTION]} | fields).encode())


def completion(**fields):
    return CompletionBody.parse(json.dumps({"model": "m", "prompt": "Hi"} | fields).encode())


def test_fields_that_ask_for_nothing_are_taken():
    harmless = {"user": "u", "store": True, "tools": [], "tool_choice": "auto", "logit_bias": {}}
    harmless |= {"response_format": {"type": "text"}, "temperature": None, "stop": None}
    assert chat(**harmless) == chat()
    assert completion(echo=False, best_of=1, suffix=None, max_tokens=None).max_tokens == 16


def test_messages_are_taken_as_clients_send_them():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    echoed = {"role": "assistant", "content": "c", "refusal": None, "annotations": []}
    assert chat(messages=[{"role": "developer", "content": parts}, echoed]).chat == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "c"},
    ]


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1]], [[1]])],
)
def test_a_prompt_has_four_forms(prompt, prompts):
    assert completion(prompt=prompt).prompt == prompts


@pytest.mark.parametrize(
    ("parse", "name", "value"),
    [
        (chat, "tools", [{"type": "function", "function": {"name": "f"}}]),
        (chat, "tool_choice", "required"),
        (chat, "response_format", {"type": "json_object"}),
        (chat, "logit_bias", {"5": 100}),
        (chat, "reasoning_effort", "high"),
        (chat, "top_logprobs", 2),
        (chat, "repetition_penalty", 1.2),
        (chat, "adapter", "support"),
        (chat, "temperature", 2.5),
        (chat, "top_p", -0.1),
        (chat, "max_tokens", 0),
        (chat, "max_tokens", True),
        (chat, "seed", 2**64),
        (chat, "stop", ["a"] * 17),
        (chat, "messages", []),
        (chat, "messages", [{"role": "tool", "content": "a"}]),
        (chat, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        (completion, "echo", True),
        (completion, "suffix", "end"),
        (completion, "best_of", 2),
        (completion, "logprobs", 1),
        (completion, "prompt", []),
        (completion, "n", 129),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(parse, name, value):
    with pytest.raises(ApiError) as refusal:
        parse(**{name: value})
    assert (refusal.value.status, refusal.value.body["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}', b'{"top_p": NaN}']
)
def test_a_body_that_is_no_json_object_is_refused(data):
    with pytest.raises(ApiError, match="JSON"):
        CompletionBody.parse(data)


@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_a_stop_string_is_found_wherever_the_pieces_split_it(pieces, stop):
    stops, sent = StopStrings([stop, ""]), ""
    for piece in pieces:
        sent += "" if stops.found else stops.add(piece)
    sent += stops.add("", last=True)
    before, found, _ = "".join(pieces).partition(stop)
    assert (sent, stops.found) == (before, bool(found))


def test_only_what_may_begin_a_stop_string_is_held_back():
    stops = StopStrings(["END"])
    assert [stops.add(piece) for piece in ("the E", "N", "T")] == ["the ", "", "ENT"]


def release_with(root, template):
    bundle = Bundle(root)
    bundle.tokenizer_dir.mkdir()
    write_tokenizer(bundle.tokenizer_dir)
    (bundle.tokenizer_dir / "chat_template.jinja").write_text(template)
    backend = SimpleNamespace(vocab_size=260, max_input_len=99, max_seq_len=128)
    return Release(bundle, backend), load_tokens(bundle.tokenizer_dir)


@pytest.mark.integration
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_the_front_and_the_gate_read_a_chat_as_transformers_does(tmp_path, start):
    release, tokens = release_with(tmp_path, CHAT_TEMPLATE.replace("{{ bos_token }}", start))
    options = {"add_generation_prompt": True, "return_dict": True}
    ids = tokens.tokenizer.apply_chat_template([QUESTION], **options)["input_ids"]
    (generation,) = release.generations(chat(model="release"))
    prompt = PromptWriter(tokens, 260, 99).chat("Hi")
    assert list(generation.prompt_ids) == list(prompt.ids) == ids
    assert prompt.messages
    assert (prompt.text is not None) == (ids[0] == tokens.bos_id) == bool(start)


@pytest.mark.integration
def test_a_special_token_stops_an_answer_only_on_its_own(tmp_path):
    release, _ = release_with(tmp_path, CHAT_TEMPLATE)
    (generation,) = release.generations(chat(model="release", stop="</s>"))
    assert list(generation.stop_token_ids) == [2]
    with pytest.raises(ApiError, match="can never match") as refusal:
        release.generations(chat(model="release", stop="</s>\n"))
    assert (refusal.value.status, refusal.value.body["error"]["param"]) == (400, "stop")
