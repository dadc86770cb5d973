"""The rules. Pure: scores and measured noise go in, limits and evidence come out."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from enginesmith.gate.reference.scores import Continuation, Floats, Precision, Score
from enginesmith.gate.report import Measurement

TOKEN_LIMIT = 6
"""In noise floors."""
MEAN_MARGIN = 2
"""The mean may reach what this many noise floors would cause, plus one token at its limit."""
MEAN_CEILING = 1.0
"""In logits. However noisy the number format, a mean above this is another model."""
QUANTIZED_MARGIN = 1.5
EVIDENCE = 10
"""The log-likelihood ratio at which one explanation beats another: 22,000 to 1."""

# An engine may be quieter or louder than measured. Each explanation gets the level it likes best.
_NOISE_LEVELS = (0.25, 0.5, 1, 2)
_LOGISTIC_SCALE = math.sqrt(3) / math.pi
_LEAST_NOISE = 1e-6
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def describe_rule(precision: Precision, tolerance: float) -> str:
    measured = f"the reference rounded to {precision.dtype}"
    if precision.quantization:
        measured += f" and to {precision.quantization}, times {QUANTIZED_MARGIN}"
    if tolerance != 1:
        measured += f", times a tolerance of {tolerance:g}"
    return (
        f"The noise floor is measured on the same tokens, with {measured}. No token's regret may "
        f"exceed {TOKEN_LIMIT} floors, nor the mean what {MEAN_MARGIN} floors would cause."
    )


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
        self._counted = _first_occurrences(continuations)

    def measure(self, scores: Sequence[Score]) -> Measurement:
        leads, noise = self._independent(dict(enumerate(scores)))
        allowed = _expected_regret(leads, MEAN_MARGIN * noise) + TOKEN_LIMIT * self.floor
        return Measurement(
            tokens=sum(len(score.leads) for score in scores),
            noise_floor=self.floor,
            max_regret=max(score.regrets.max() for score in scores),
            token_limit=TOKEN_LIMIT * self.floor,
            mean_regret=np.maximum(leads[:, 0], 0).mean(),
            mean_limit=min(allowed / len(noise), MEAN_CEILING),
        )

    def bad_tokens(self, index: int, score: Score) -> list[int]:
        """Of the continuation at `index`, or of its first tokens."""
        return np.flatnonzero(score.regrets > self.limits[index][: len(score.leads)]).tolist()

    def accepts(self, scores: Sequence[Score]) -> bool:
        measured = self.measure(scores)
        return measured.mean_regret <= measured.mean_limit and not any(
            self.bad_tokens(index, score) for index, score in enumerate(scores)
        )

    def is_unusual(self, scores: Sequence[Score]) -> bool:
        """Whether there is more regret than the noise floor itself would cause."""
        leads, noise = self._independent(dict(enumerate(scores)))
        return bool(np.maximum(leads[:, 0], 0).sum() > _expected_regret(leads, noise))

    def surprise(self, scores: Mapping[int, Score]) -> float:
        """Minus the log-likelihood of the choices, had they come from these logits plus noise.

        It only grows with more tokens, so a part of the continuations gives a lower bound.
        """
        leads, noise = self._independent(scores)
        scaled = np.pad(leads / (_LOGISTIC_SCALE * noise[:, None]), ((0, 0), (0, 1)))
        return min(
            float(np.logaddexp.reduce(scaled / level, axis=1).sum()) for level in _NOISE_LEVELS
        )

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
    """In total, if Gaussian noise of this size were added to every gap between two logits."""
    logits = np.pad(leads, ((0, 0), (0, 1)))
    gaps = logits.max(axis=1, keepdims=True) - logits
    chances = _erfc(gaps / (math.sqrt(2) * noise[:, None])) / 2
    return float(((gaps * chances).sum(axis=1) / np.maximum(chances.sum(axis=1) - 0.5, 1)).sum())
