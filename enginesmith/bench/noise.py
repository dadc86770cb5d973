"""How far a figure can be trusted, judged by the spread between its rounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import variance

# Student's t for a two-sided 95% interval, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 12: 2.18, 20: 2.09, 40: 2.02}


@dataclass(frozen=True)
class Change:
    """How a figure differs between two measurements."""

    old: float
    new: float
    percent: float
    """Of `old`. It is positive if `new` is larger."""
    noise_percent: float | None
    """Half the 95% confidence interval of `percent`. None if either was measured only once."""

    @property
    def beyond_noise(self) -> bool:
        """Whether the change is known to be larger than its noise."""
        return self.noise_percent is not None and abs(self.percent) > self.noise_percent

    def __str__(self) -> str:
        noise = "(noise unknown)" if self.noise_percent is None else f"± {self.noise_percent:.1f}%"
        return f"{self.percent:+.1f}% {noise}"


def margin_percent(base: float, *series: Sequence[float]) -> float | None:
    """Return half the 95% interval of one series' mean, or of the difference of two (Welch's).

    It is in percent of `base`, and None if a series has fewer than two values.
    """
    if min(map(len, series)) < 2:
        return None
    squared_errors = [(variance(values) / len(values), len(values) - 1) for values in series]
    if not (total := sum(error for error, _ in squared_errors)):
        return 0.0
    freedom = 1 / sum((error / total) ** 2 / degrees for error, degrees in squared_errors)
    t = min(value for degrees, value in _T.items() if degrees <= round(freedom, 6))
    return 100 * t * math.sqrt(total) / base
