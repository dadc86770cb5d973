import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginesmith.engine.info import Limits
from enginesmith.gate.settings import GateSettings
from enginesmith.gate.suite import MIXED, Suite, check_of
from enginesmith.model.tokens import load_tokens
from tests.support.models import FIXTURES

ROOMY = Limits(max_batch_size=8, max_input_len=300, max_seq_len=512, max_num_tokens=4096)


@pytest.fixture(scope="module")
def kinds(tiny_model):
    return [(load_tokens(tiny_model), 260), (load_tokens(FIXTURES / "models/llama-gqa"), 128)]


@st.composite
def any_limits(draw):
    length = draw(st.integers(2, 200))
    longest = draw(st.integers(1, length))
    return Limits(
        max_batch_size=draw(st.integers(1, 9)),
        max_input_len=longest,
        max_seq_len=length,
        max_num_tokens=draw(st.integers(longest, 600)),
    )


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(any_limits(), st.integers(0, 1), st.integers(0, 10), st.integers(1, 300))
def test_every_request_fits_any_limits(kinds, limits, kind, adapters, new_tokens):
    tokens, size = kinds[kind]
    suite = Suite(GateSettings(max_new_tokens=new_tokens), tokens, size, limits, "cpp")
    groups = suite.groups([f"a{number}" for number in range(adapters)], speculates=True)
    ids = [request.id for group in groups for request in group.requests]
    assert len(ids) == len(set(ids))
    for batch in (batch for group in groups for batch in group.batches):
        lengths = [len(request.prompt_ids) for request in batch]
        assert len(batch) <= limits.max_batch_size
        assert min(lengths) >= 1
        assert max(lengths) <= limits.max_input_len
        assert sum(lengths) <= limits.max_num_tokens
        assert max(lengths) + max(each.max_new_tokens for each in batch) <= limits.max_seq_len
        for request in batch:
            assert request.max_new_tokens >= 1
            assert max(request.prompt_ids) < size
            if request.text is not None:
                assert tuple(tokens.tokenizer.encode(request.text)) == request.prompt_ids


def base_requests(kinds, limits=ROOMY, **chosen):
    (base,) = Suite(GateSettings(**chosen), *kinds[0], limits, "cpp").groups([], False)
    return {request.id: request for request in base.requests}


def test_the_long_prompt_reaches_the_runtimes_limit_or_the_cap(kinds):
    assert len(base_requests(kinds)["long prompt/1"].prompt_ids) == 300
    assert len(base_requests(kinds, long_prompt_tokens=99)["long prompt/1"].prompt_ids) == 99


def test_a_chat_template_that_writes_bos_gets_no_second(kinds):
    chat = base_requests(kinds)["chat/1"]
    assert (chat.prompt_ids[0], chat.prompt_ids.count(1)) == (1, 1)


def test_each_end_id_has_a_prompt_that_leads_to_it(kinds):
    requests = base_requests(kinds)
    assert 2 in requests["end ids/1"].prompt_ids
    assert 3 in requests["end ids/2"].prompt_ids
    assert requests["long generation/1"].end_ids == ()


def test_suite_none_asks_only_the_given_prompts(kinds):
    requests = base_requests(kinds, suite="none", prompts=[[1, 17, 42]]).values()
    assert [(check_of(each), each.prompt_ids) for each in requests] == [
        ("your prompts", (1, 17, 42))
    ]


def test_every_adapter_shares_a_batch_with_the_base_model(kinds):
    names = [f"a{number}" for number in range(9)]
    groups = Suite(GateSettings(max_batch_size=4), *kinds[0], ROOMY, "cpp").groups(names, False)
    (mixed,) = (group for group in groups if group.name == MIXED)
    users = [{request.adapter for request in batch} for batch in mixed.batches]
    assert all(None in batch for batch in users)
    assert set().union(*users) == {None, *names}


@pytest.mark.parametrize("kind", [0, 1], ids=["text", "token ids"])
@pytest.mark.parametrize(("suite", "count"), [("standard", 16), ("none", 1)])
def test_an_adapter_gets_the_openings_in_the_standard_suite(kinds, kind, suite, count):
    chosen = GateSettings(suite=suite, prompts=[[1, 17, 42]])
    _, adapter, _ = Suite(chosen, *kinds[kind], ROOMY, "cpp").groups(["a"], False)
    assert len({request.prompt_ids for request in adapter.requests}) == count


@pytest.mark.parametrize(
    ("window", "settings", "length", "is_reported"),
    [
        (200, {}, 225, False),
        (290, {}, 300, False),
        (400, {}, 99, True),
        (200, {"max_long_prompt_tokens": 150}, 99, True),
        (600, {}, 99, False),
    ],
    ids=["crossed", "barely", "past max_input_len", "past the cap", "past what the engine holds"],
)
def test_the_long_prompt_crosses_a_window_or_says_so(kinds, window, settings, length, is_reported):
    chosen = GateSettings(long_prompt_tokens=99, **settings)
    (base,) = Suite(chosen, *kinds[0], ROOMY, "cpp", {"the window": window}).groups([], False)
    assert len(base.requests[-1].prompt_ids) == length
    assert ("past the window" in base.skipped) == is_reported


@pytest.mark.parametrize(("text", "ids"), [("<s>", (1,)), ("<s><s>x", (1, 1, 91))])
def test_a_prompt_whose_bos_a_server_would_drop_is_sent_as_ids(kinds, text, ids):
    (request,) = base_requests(kinds, suite="none", prompts=[text]).values()
    assert (request.prompt_ids, request.text) == (ids, None)
