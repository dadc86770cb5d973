"""Stopping, sampling, drafts, limits and adapters, on one running compiled engine."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from enginesmith.errors import InputError
from enginesmith.lora.packed import read_packed
from enginesmith.toolchains.embedded.session import EngineSession, Generation
from tests.embedded.reference import NOISE, load_reference, logits_for, prompt_of, regret
from tests.support.engines import build_bundle

pytestmark = pytest.mark.integration

PLAIN = Generation(prompt_of(9), 12)
SAMPLED = replace(PLAIN, temperature=1.5, seed=7)
FLAGS = {"max_batch_size": 3, "max_input_len": 40, "max_seq_len": 64, "max_draft_len": 4}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, tiny_model, tiny_adapters):
    return build_bundle(tmp_path_factory.mktemp("limited"), tiny_model, tiny_adapters, flags=FLAGS)


@pytest.fixture(scope="module")
def session(bundle):
    with EngineSession(bundle.engine_dir, bundle.root / "ranks.log") as session:
        yield session


@pytest.fixture(scope="module")
def greedy(session):
    return answer(session, PLAIN).output_ids


def answer(session, generation, **changes):
    [completion] = session.generate([replace(generation, **changes)])
    return completion


def arrays(bundle, name="support"):
    packed = read_packed(bundle.adapters[name])
    return packed.weights.copy(), packed.config.copy()


def test_an_end_id_is_reported_and_left_out(session, greedy):
    done = answer(session, PLAIN, end_ids=(1, greedy[5]))
    assert done.output_ids == greedy[: greedy.index(greedy[5])]
    assert (done.finish_reason, done.end_id) == ("end", greedy[5])


def test_a_stop_sequence_stays_in_the_answer_and_never_starts_in_the_prompt(session, greedy):
    straddling = (PLAIN.prompt_ids[-1], greedy[0])
    done = answer(session, PLAIN, stop_sequences=[(), straddling, greedy[3:6]])
    assert (done.output_ids, done.finish_reason) == (greedy[:6], "stop")


def test_tokens_stream_and_one_request_can_be_cancelled(session, greedy):
    seen = {0: [], 1: []}

    def on_token(index, token):
        seen[index].append(token)
        return index == 0 and len(seen[0]) == 3

    cancelled, whole = session.generate([PLAIN, PLAIN], on_token)
    assert cancelled.output_ids == tuple(seen[0]) == greedy[:3]
    assert whole.output_ids == tuple(seen[1]) == greedy
    assert cancelled.seconds < whole.seconds


def test_requests_beyond_the_batch_size_wait_for_a_place(session, tiny_model):
    generations = [Generation(prompt_of(3 + 5 * i), 3 + 4 * i % 11) for i in range(8)]
    order = []
    completions = session.generate(generations, lambda index, _: order.append(index))
    for moment in range(len(order)):
        assert len(set(order[: moment + 1]) & set(order[moment:])) <= FLAGS["max_batch_size"]
    reference = load_reference(tiny_model)
    for generation, done in zip(generations, completions, strict=True):
        assert len(done.output_ids) == generation.max_new_tokens
        assert regret(reference, generation.prompt_ids, done.output_ids) <= NOISE["float16"]


@pytest.mark.parametrize("right", range(5))
def test_a_draft_is_accepted_up_to_its_first_wrong_token(session, greedy, right):
    draft = [*greedy[:right], *((token + 1) % 260 for token in greedy[right:4])]
    assert answer(session, PLAIN, draft_ids=draft).output_ids == greedy[: right + 1]


def test_a_draft_passes_neither_the_length_nor_an_end_id(session, greedy):
    drafted = replace(PLAIN, draft_ids=greedy[:4])
    assert answer(session, drafted, max_new_tokens=2).output_ids == greedy[:2]
    assert answer(session, drafted, end_ids=greedy[1:2]).output_ids == greedy[:1]


def test_a_seed_fixes_what_is_sampled(session, greedy):
    first, again, other = session.generate([SAMPLED, SAMPLED, replace(SAMPLED, seed=8)])
    assert first.output_ids == again.output_ids
    assert first.output_ids not in (other.output_ids, greedy)
    drafted = answer(session, SAMPLED, draft_ids=first.output_ids[:4])
    assert drafted.output_ids == first.output_ids[:5]


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-320}])
def test_sampling_narrowed_to_one_token_is_greedy(session, greedy, narrowing):
    assert answer(session, SAMPLED, **narrowing).output_ids == greedy


def test_samples_follow_the_models_distribution(session, tiny_model):
    best = logits_for(load_reference(tiny_model), PLAIN.prompt_ids, ())[0].topk(6)
    chances = (best.values / 2).softmax(0)
    kept = int((chances.cumsum(0) < 0.8).sum()) + 1
    one = replace(PLAIN, max_new_tokens=1, temperature=2, top_k=6, top_p=0.8)
    drawn = session.generate([replace(one, seed=seed) for seed in range(900)])
    counts = Counter(done.output_ids[0] for done in drawn)
    assert set(counts) == set(best.indices[:kept].tolist())
    for token, chance in zip(best.indices[:kept].tolist(), chances, strict=False):
        assert counts[token] / 900 == pytest.approx(float(chance / chances[:kept].sum()), abs=0.05)


def test_a_request_at_the_limits_is_answered_in_full(session):
    assert len(answer(session, Generation(prompt_of(40), 24)).output_ids) == 24


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"prompt_ids": prompt_of(41)}, "max_input_len of 40"),
        ({"max_new_tokens": 56}, "max_seq_len of 64. Ask for at most 55"),
        ({"draft_ids": [5] * 5}, "max_draft_len of 4"),
        ({"prompt_ids": ()}, "empty"),
        ({"max_new_tokens": 0}, "at least one"),
        ({"prompt_ids": (5, 260)}, "260 is outside the vocabulary"),
        ({"draft_ids": (-1,)}, "-1 is outside the vocabulary"),
        ({"temperature": float("nan")}, "Cannot sample"),
        ({"top_p": 1.5}, "Cannot sample"),
        ({"task_id": 99}, "task 99 not found in cache"),
    ],
)
def test_a_bad_request_fails_alone(session, greedy, changes, reason):
    bad, good = session.generate([replace(PLAIN, **changes), PLAIN])
    assert (bad.finish_reason, bad.output_ids) == ("error", ())
    assert reason in bad.error
    assert good.output_ids == greedy


def test_an_adapter_can_be_replaced_and_dropped(session, bundle, greedy):
    task_id, answers = 2**64 - 1, []
    for name in ("support", "tone", "support"):
        session.load_adapter(task_id, *(array[None] for array in arrays(bundle, name)))
        answers.append(answer(session, PLAIN, task_id=task_id).output_ids)
    assert answers[0] == answers[2]
    assert len({*answers, greedy}) == 3
    session.drop_adapter(task_id)
    assert "not found in cache" in answer(session, PLAIN, task_id=task_id).error


@pytest.mark.parametrize("module_id", [2, 3, 6])
def test_an_overflow_is_an_error_for_its_own_request_only(session, bundle, greedy, module_id):
    weights, config = arrays(bundle)
    weights[config[:, 0] == module_id] *= 2000
    session.load_adapter(1, weights, config)
    overflowed, good = session.generate([replace(PLAIN, task_id=1), PLAIN])
    assert "non-finite" in overflowed.error
    assert good.output_ids == greedy


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda w, c: (w.astype(np.float32), c), "are float32, but the engine is float16"),
        (lambda w, c: (w.view("V2"), c), "are bfloat16, but the engine is float16"),
        (lambda w, c: (w * np.nan, c), "non-finite"),
        (lambda w, c: (w[1:], c), "do not fit"),
        (lambda w, c: (w[:, :100], c), "a row has 100"),
        (lambda w, c: (w, c * [1, 1, 2]), "rank 16, but the engine's max_lora_rank is 8"),
        (lambda w, c: (w, c * [1, 1, 0]), "at rank 0"),
        (lambda w, c: (w, c * [1, 2, 1]), "model of 2 layers"),
        (lambda w, c: (w, c * [1, 0, 1]), "twice"),
        (lambda w, c: (w, c * [20, 1, 1]), "the module id"),
        (lambda w, c: (w, np.pad(c, [(0, 0), (0, 1)], constant_values=1)), "DoRA"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(session, bundle, greedy, spoil, reason):
    with pytest.raises(InputError, match=reason):
        session.load_adapter(2, *spoil(*arrays(bundle)))
    assert answer(session, PLAIN).output_ids == greedy


@pytest.mark.parametrize(
    ("flags", "reason"),
    [({}, "built without LoRA"), ({"lora_target_modules": "attn_q"}, "has only attn_q, attn_k")],
)
def test_an_engine_takes_only_the_adapters_it_was_built_for(
    tmp_path, tiny_model, bundle, flags, reason
):
    engine = build_bundle(tmp_path, tiny_model, flags=flags).engine_dir
    with (
        EngineSession(engine, tmp_path / "ranks.log") as session,
        pytest.raises(InputError, match=reason),
    ):
        session.load_adapter(1, *arrays(bundle))
