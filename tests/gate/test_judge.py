"""The rules alone, on logits with noise of a known size."""

import numpy as np
import pytest

from enginesmith.gate.judge.rules import EVIDENCE, Judge
from enginesmith.gate.reference.scores import RIVALS, Continuation, Score

FLOOR = 0.1


def choices(seed, noise, tokens=256):
    """Scores of the greedy choices under noise that moves each gap by `noise`, and their truth."""
    chance = np.random.default_rng(seed)
    logits = -np.cumsum(chance.exponential(1.2, (tokens, RIVALS + 1)), axis=1)
    noisy = logits + chance.normal(0, noise / 2**0.5, logits.shape)
    chosen = noisy.argmax(axis=1)

    def score(table):
        leads = table - table[np.arange(tokens), chosen, None]
        leads[np.arange(tokens), chosen] = -np.inf
        return Score(
            np.zeros((tokens, RIVALS), int), -np.sort(-leads, axis=1)[:, :RIVALS], np.zeros(tokens)
        )

    return score(logits), score(noisy)


def judge_of(output_ids, margin=1):
    continuation = Continuation(None, (0,), tuple(output_ids))
    return Judge([continuation], [np.full(len(continuation), FLOOR)], margin)


@pytest.mark.parametrize("tokens", [1, 4, 32, 256])
def test_noise_at_the_floor_passes_at_any_length(tokens):
    judge = judge_of(range(tokens))
    assert all(judge.accepts([choices(seed, FLOOR, tokens)[0]]) for seed in range(200))


def test_noise_well_above_the_floor_fails():
    judge = judge_of(range(256))
    assert not any(judge.accepts([choices(seed, 6 * FLOOR)[0]]) for seed in range(50))


def test_tolerance_scales_the_limits():
    score = choices(0, 6 * FLOOR)[0]
    assert judge_of(range(256), margin=6).accepts([score])


def test_many_small_regrets_fail_on_the_mean_unless_they_are_one_loop():
    score = Score(
        np.zeros((100, RIVALS), int), np.tile([3 * FLOOR, *[-9] * 7], (100, 1)), np.zeros(100)
    )
    varied, looping = judge_of(range(100)), judge_of([5] * 100)
    assert varied.bad_tokens(0, score) == []
    assert not varied.accepts([score])
    assert looping.accepts([score])


def test_no_floor_is_high_enough_to_excuse_another_model():
    assert not judge_of(range(256), margin=1000).accepts([choices(0, 100)[0]])


def test_the_true_logits_win_although_both_are_within_the_limits():
    judge = judge_of(range(256))
    assumed, true = choices(1, 1.5 * FLOOR)
    assert judge.accepts([assumed])
    assert judge.surprise({0: assumed}) - judge.surprise({0: true}) > EVIDENCE
    assert judge.surprise({0: assumed.head(50)}) < judge.surprise({0: assumed})
