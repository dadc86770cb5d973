from functools import partial
from types import SimpleNamespace

import pytest

from enginesmith.engine.runtime import Answer, Message, Recording, Request
from enginesmith.gate.judge.checks import judge_group
from enginesmith.gate.judge.protocol import Vocabulary, continuation_of, protocol_error
from enginesmith.gate.suite import Group
from enginesmith.model.tokens import load_tokens

HELLO = (75, 72, 79, 79, 82)
REQUEST = Request(id="plain/1", prompt_ids=(1, 75, 76), text="hi", max_new_tokens=5, end_ids=(2, 3))
RIGHT = Answer(
    id="plain/1", prompt_ids=(1, 75, 76), output_ids=HELLO, finish_reason="length", text="hello"
)


@pytest.fixture(scope="module")
def vocabulary(tiny_model):
    return Vocabulary(load_tokens(tiny_model), 260)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, None),
        ({"text": " hello"}, None),
        ({"prompt_ids": (75, 76)}, "bos_missing"),
        ({"prompt_ids": (1, 1, 75, 76)}, "bos_doubled"),
        ({"prompt_ids": (1, 75)}, "prompt_truncated"),
        ({"prompt_ids": (1, 9)}, "other_tokenizer"),
        ({"prompt_ids": ()}, "other_tokenizer"),
        ({"text": "hallo"}, "other_tokenizer"),
        ({"text": "hihello"}, "prompt_echoed"),
        ({"output_ids": (1, 75, 76, *HELLO)}, "prompt_echoed"),
        ({"output_ids": (*HELLO, 9)}, "unexplained"),
        ({"output_ids": (75, 260)}, "unexplained"),
        ({"output_ids": (75, -1)}, "unexplained"),
        ({"output_ids": (75, 3, 72)}, "wrong_eos"),
        ({"finish_reason": "error", "error": "LoRA task 0 not found in cache"}, "adapter_not_sent"),
    ],
)
def test_what_shows_without_the_reference(vocabulary, changes, cause):
    found = protocol_error(REQUEST, RIGHT.model_copy(update=changes), vocabulary, takes_text=True)
    assert (found and found.cause) == cause


def test_stopping_with_no_end_id_is_early(vocabulary):
    request = REQUEST.model_copy(update={"end_ids": (), "max_new_tokens": 9})
    assert protocol_error(request, RIGHT, vocabulary, takes_text=False).cause == "early_stop"


@pytest.mark.parametrize("reason", ["end", "length"])
def test_a_short_answer_counts_as_choosing_an_end_id(vocabulary, reason):
    short = RIGHT.model_copy(update={"output_ids": (), "finish_reason": reason})
    continuation = continuation_of(REQUEST, short, vocabulary)
    assert (len(continuation), continuation.end_ids) == (1, (2, 3))
    assert continuation_of(REQUEST, RIGHT, vocabulary).end_ids == ()


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ("<s>user: Why?\nassistant:", "other_chat_template"),
        ("<s>[INST] Why? [/INST]", "other_chat_template"),
        ("Why?", "other_chat_template"),
        ("ief.<s>user: Why?\nassistant:", "prompt_truncated"),
        ("<s>[INST] Wyh? [/INST]", "other_tokenizer"),
    ],
)
def test_another_chat_template_is_told_from_a_cut_prompt(vocabulary, sent, cause):
    text = "<s>system: Be brief.<s>user: Why?\nassistant:"
    encode = partial(vocabulary.tokens.tokenizer.encode, add_special_tokens=False)
    chat = {"text": text, "messages": (Message(role="user", content="Why?"),)}
    request = REQUEST.model_copy(update=chat | {"prompt_ids": tuple(encode(text))})
    answer = RIGHT.model_copy(update={"prompt_ids": tuple(encode(sent))})
    assert protocol_error(request, answer, vocabulary, takes_text=True).cause == cause


def test_a_chat_that_was_answered_before_midnight_is_not_wrong(vocabulary):
    encode = vocabulary.tokens.tokenizer.encode
    asked, used = (tuple(encode(f"{day} Jul 2024 user: Why?")) for day in (27, 26))
    messages = (Message(role="user", content="Why?"),)
    request = REQUEST.model_copy(update={"prompt_ids": asked, "messages": messages})
    recording = Recording(runtime="cpp", answers=[RIGHT.model_copy(update={"prompt_ids": used})])
    engine = SimpleNamespace(vocabulary=vocabulary)
    result = judge_group(Group("base", ((request,),)), recording, None, engine)
    assert (result.verdict, result.finding.cause) == ("could_not_run", "date_changed")
