"""Compares the log-probabilities that a runtime reported with the reference's. Pure.

They are compared as log-odds, log(p / (1 - p)). Noise in the logits moves those about equally for
a likely token and an unlikely one.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from enginesmith.gate.reference.scores import Floats, Score

GROUP_LIMIT = 3
"""A group's root mean square error may be this many noise floors."""
ANSWER_LIMIT = 6
"""One answer's may be this many."""
UNUSUAL = 1.5
"""Above this many floors, a group that is within its limits is searched for every fault."""

# A token that is surer than this says nothing, and its log-odds would magnify any rounding.
_LEAST_DOUBT = 0.01
# A runtime may hold the probability itself in float16.
_READING_ERROR = 5e-4
_LEAST_LEVEL = 0.5
# Errors have heavy tails, so they are weighed by Student's t, at the level that suits them best.
_DEGREES = 6
_LEVELS = np.geomspace(0.2, 6, 48)[:, None]
# The errors of one answer share a prompt's rounding, so each counts for less than a whole token.
_INDEPENDENCE = 2 / 3


class LogProbs:
    """A runtime's log-probabilities for some continuations, and how far healthy ones may be off."""

    def __init__(
        self,
        reported: Sequence[Floats],
        exact: Sequence[Score],
        rounded: Sequence[Score],
        noise: Sequence[Floats],
        counted: Sequence[NDArray[np.bool_]],
        margin: float,
    ) -> None:
        """`reported` has NaN for a missing value. `noise` is the floor of each choice."""
        self._reported = [_log_odds(each) for each in reported]
        self._used, simulated, doubts = [], [], []
        for index, (own, score) in enumerate(zip(reported, exact, strict=True)):
            doubts.append(_doubt(np.minimum(own, score.log_probs)))
            self._used.append(counted[index] & (doubts[-1] > _LEAST_DOUBT))
            moved = _log_odds(rounded[index].log_probs) - _log_odds(score.log_probs)
            simulated.append((margin * moved / noise[index])[self._used[-1]])
        self.count = sum(map(len, simulated))
        level = max(_LEAST_LEVEL, _rms(np.nan_to_num(np.concatenate(simulated))))
        self._floors = [
            np.hypot(level * each, _READING_ERROR / doubt)
            for each, doubt in zip(noise, doubts, strict=True)
        ]

    def errors(self, scores: Mapping[int, Score]) -> Floats:
        """Return the runtime's value minus the reference's, in floors, for the tokens that tell.

        `scores` is by the continuation's index, and each may cover only its first tokens.
        """
        return np.concatenate([self._errors(*each)[self._mask(*each)] for each in scores.items()])

    def size(self, scores: Mapping[int, Score], limit: float = GROUP_LIMIT) -> float:
        """Return the root mean square error. No token counts for more than twice the limit."""
        return _rms(self.errors(scores).clip(-2 * limit, 2 * limit))

    def exceeds(self, scores: Mapping[int, Score], limit: float = GROUP_LIMIT) -> bool:
        """Tell whether the error is over a limit, which is wider for a few tokens."""
        count = max(1, len(self.errors(scores)))
        return self.size(scores, limit) > limit * math.sqrt(1 + 4 / count)

    def accepts(self, scores: Mapping[int, Score]) -> bool:
        """Tell whether the group and each of its answers are within their limits."""
        answers = (self.exceeds({index: score}, ANSWER_LIMIT) for index, score in scores.items())
        return not self.exceeds(scores) and not any(answers)

    def surprise(self, scores: Mapping[int, Score]) -> float:
        """Return minus the log-likelihood of the errors, plus what makes every term positive."""
        tails = np.log1p((self.errors(scores) / _LEVELS) ** 2 / _DEGREES) * (_DEGREES + 1) / 2
        return _INDEPENDENCE * float((tails + np.log(_LEVELS / _LEVELS[0])).sum(axis=1).min())

    def are_unrelated(self, scores: Sequence[Score]) -> bool:
        """Tell whether most values are a whole logit off, as they are after greedy sampling."""
        gaps = [
            (own - _log_odds(score.log_probs))[used]
            for own, score, used in zip(self._reported, scores, self._used, strict=True)
        ]
        return bool(np.median(np.abs(np.concatenate(gaps))) > 1)

    def pattern(self, exact: Sequence[Score]) -> Floats:
        """Return the errors against the exact scores, without outliers or their common trend.

        Almost any fault makes a model less sure of its favourites, and so the trend with the
        exact log-odds tells no fault from another.
        """
        return self._detrended(self.errors(dict(enumerate(exact))), exact)

    def trace(self, faulty: Sequence[Score], exact: Sequence[Score]) -> Floats:
        """Return the pattern of errors that a runtime with the fault in `faulty` would have."""
        errors = [self.errors(dict(enumerate(scores))) for scores in (exact, faulty)]
        return self._detrended(np.nan_to_num(errors[0] - errors[1]), exact)

    def weights(self, exact: Sequence[Score]) -> list[Floats]:
        """Return the factors that make a sum of log-probabilities follow the pattern of errors."""
        used = np.concatenate(self._used)
        weights = np.zeros(len(used))
        doubts = np.concatenate([_doubt(score.log_probs) for score in exact])
        weights[used] = self.pattern(exact) / (np.concatenate(self._floors) * doubts)[used]
        return np.split(weights, np.cumsum([len(each) for each in self._used])[:-1])

    def _detrended(self, errors: Floats, exact: Sequence[Score]) -> Floats:
        odds = np.concatenate([_log_odds(score.log_probs) for score in exact])
        floors, used = np.concatenate(self._floors), np.concatenate(self._used)
        trends = np.stack([1 / floors, odds / floors], axis=1)[used]
        most = 3 * np.median(np.abs(errors))
        clipped = errors.clip(-most, most)
        pattern: Floats = clipped - trends @ np.linalg.lstsq(trends, clipped)[0]
        return pattern

    def _errors(self, index: int, score: Score) -> Floats:
        length = len(score.log_probs)
        gaps = self._reported[index][:length] - _log_odds(score.log_probs)
        return gaps / self._floors[index][:length]

    def _mask(self, index: int, score: Score) -> NDArray[np.bool_]:
        return self._used[index][: len(score.log_probs)]


def _doubt(log_probs: Floats) -> Floats:
    return np.maximum(-np.expm1(log_probs), _LEAST_DOUBT)


def _log_odds(log_probs: Floats) -> Floats:
    return log_probs - np.log(_doubt(log_probs))


def _rms(values: Floats) -> float:
    return math.sqrt(float(np.mean(values**2))) if len(values) else 0.0
