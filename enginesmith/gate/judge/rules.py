"""The rules. Pure: scores and measured noise go in, limits and evidence come out."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from enginesmith.gate.judge.log_probs import GROUP_LIMIT, UNUSUAL, LogProbs
from enginesmith.gate.reference.scores import Continuation, Floats, Precision, Score
from enginesmith.gate.report import Measurement

TOKEN_LIMIT = 6
"""One token's regret may be this many noise floors."""
MEAN_MARGIN = 2
"""The mean may reach what this many noise floors would cause, plus one token at its limit."""
MEAN_CEILING = 1.0
"""However noisy the number format, a mean of more logits than this is another model."""
QUANTIZED_MARGIN = 1.5
EVIDENCE = 10
"""The log-likelihood ratio at which one explanation beats another: 22,000 to 1."""

# An engine may be quieter or louder than measured. Each explanation gets the level it likes best.
_NOISE_LEVELS = (0.25, 0.5, 1, 2)
_LOGISTIC_SCALE = math.sqrt(3) / math.pi
_LEAST_NOISE = 1e-6
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def describe_rule(precision: Precision, tolerance: float) -> str:
    """Say in words how an engine of this precision is judged."""
    measured = f"the reference rounded to {precision.dtype}"
    if precision.activations:
        measured += f", its activations to {precision.activations.partition('/')[0]}"
    if precision.kv_cache:
        measured += f", its KV cache to {precision.kv_cache}"
    if precision.quantization:
        measured += f" and its weights to {precision.quantization}, times {QUANTIZED_MARGIN}"
    if tolerance != 1:
        measured += f", times a tolerance of {tolerance:g}"
    return (
        f"The noise floor is measured on the same tokens, with {measured}. No token's regret may "
        f"exceed {TOKEN_LIMIT} floors, nor the mean what {MEAN_MARGIN} floors would cause. "
        f"Log-probabilities may be {GROUP_LIMIT} floors off."
    )


def gap_noise(exact: Sequence[Score], rounded: Sequence[Score]) -> list[Floats]:
    """Return how far rounding moves the gap between two likely tokens, at each choice."""
    pairs = zip(exact, rounded, strict=True)
    errors = [np.pad(noisy.leads - true.leads, ((0, 0), (0, 1))) for true, noisy in pairs]
    return [np.nan_to_num(math.sqrt(2) * error.std(axis=1, ddof=1)) for error in errors]


class Judge:
    """Holds the limits for some continuations, and weighs any scores of them against those."""

    def __init__(
        self, continuations: Sequence[Continuation], noise: Sequence[Floats], margin: float
    ) -> None:
        # One measurement at one position can be low by luck, so none counts as below the typical.
        typical = max(math.sqrt(np.mean(np.concatenate(noise) ** 2)), _LEAST_NOISE)
        self.floor = margin * typical
        self.noise = [margin * np.maximum(each, typical) for each in noise]
        self.limits = [TOKEN_LIMIT * each for each in self.noise]
        self.log_probs: LogProbs | None = None
        self._margin, self._counted = margin, _first_occurrences(continuations)

    def add_log_probs(
        self, reported: Sequence[Floats], exact: Sequence[Score], rounded: Sequence[Score]
    ) -> None:
        """Judge a runtime's log-probabilities too, if it gave any and they are the model's own.

        An engine that was a whole logit off would choose wrong tokens. Where it does not, its
        values were taken after sampling, and say nothing about it.
        """
        found = LogProbs(reported, exact, rounded, self.noise, self._counted, self._margin)
        if found.count and not (found.are_unrelated(exact) and self.accepts(exact)):
            self.log_probs = found

    def measure(self, scores: Sequence[Score]) -> Measurement:
        """Return the figures of a whole group, with their limits."""
        every = dict(enumerate(scores))
        leads, noise = self._independent(every)
        allowed = _expected_regret(leads, MEAN_MARGIN * noise) + TOKEN_LIMIT * self.floor
        return Measurement(
            tokens=sum(len(score.leads) for score in scores),
            noise_floor=self.floor,
            max_regret=max(score.regrets.max() for score in scores),
            token_limit=TOKEN_LIMIT * self.floor,
            mean_regret=np.maximum(leads[:, 0], 0).mean(),
            mean_limit=min(allowed / len(noise), MEAN_CEILING),
            log_prob_error=self.log_probs.size(every) if self.log_probs else None,
            log_prob_limit=GROUP_LIMIT if self.log_probs else None,
        )

    def bad_tokens(self, index: int, score: Score) -> list[int]:
        """Return the places where regret is over its limit, in the continuation at `index`."""
        return np.flatnonzero(score.regrets > self.limits[index][: len(score.leads)]).tolist()

    def rejects_part(self, scores: Mapping[int, Score]) -> bool:
        """Tell whether some continuations, or their first tokens, already break a limit."""
        if any(self.bad_tokens(index, score) for index, score in scores.items()):
            return True
        return self.log_probs is not None and not self.log_probs.accepts(scores)

    def accepts(self, scores: Sequence[Score]) -> bool:
        """Tell whether a whole group is within every limit."""
        measured = self.measure(scores)
        within = measured.mean_regret <= measured.mean_limit
        return within and not self.rejects_part(dict(enumerate(scores)))

    def is_unusual(self, scores: Sequence[Score]) -> bool:
        """Tell whether the errors are larger than the noise floor itself would make them."""
        every = dict(enumerate(scores))
        if self.log_probs:
            return self.log_probs.exceeds(every, UNUSUAL)
        leads, noise = self._independent(every)
        return bool(np.maximum(leads[:, 0], 0).sum() > _expected_regret(leads, noise))

    def surprise(self, scores: Mapping[int, Score]) -> float:
        """Return minus the log-likelihood of the answers, had they come from these logits.

        It only grows with more tokens, so a part of the continuations gives a lower bound.
        """
        leads, noise = self._independent(scores)
        scaled = np.pad(leads / (_LOGISTIC_SCALE * noise[:, None]), ((0, 0), (0, 1)))
        choices = min(
            float(np.logaddexp.reduce(scaled / level, axis=1).sum()) for level in _NOISE_LEVELS
        )
        return choices + (self.log_probs.surprise(scores) if self.log_probs else 0)

    def _independent(self, scores: Mapping[int, Score]) -> tuple[Floats, Floats]:
        leads, noise = [], []
        for index, score in scores.items():
            counted = self._counted[index][: len(score.leads)]
            leads.append(score.leads[counted])
            noise.append(self.noise[index][: len(counted)][counted])
        return np.concatenate(leads), np.concatenate(noise)


def _first_occurrences(continuations: Sequence[Continuation]) -> list[NDArray[np.bool_]]:
    """A model in a loop meets one near-tie again and again; sums count each token pair once."""
    seen = set()
    masks = []
    for continuation in continuations:
        ids = (continuation.prompt_ids[-1], *continuation.output_ids, None)
        mask = np.zeros(len(continuation), dtype=np.bool_)
        for position in range(len(continuation)):
            pair = (continuation.adapter, *ids[position : position + 2])
            mask[position] = pair not in seen
            seen.add(pair)
        masks.append(mask)
    return masks


def _expected_regret(leads: Floats, noise: Floats) -> float:
    """Return the total regret if Gaussian noise were added to every gap between two logits."""
    logits = np.pad(leads, ((0, 0), (0, 1)))
    gaps = logits.max(axis=1, keepdims=True) - logits
    chances = _erfc(gaps / (math.sqrt(2) * noise[:, None])) / 2
    return float(((gaps * chances).sum(axis=1) / np.maximum(chances.sum(axis=1) - 0.5, 1)).sum())
