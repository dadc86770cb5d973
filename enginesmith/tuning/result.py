"""What became of each candidate, and the choice among them."""

from collections.abc import Sequence
from typing import Any, Literal

from enginesmith.bench import BenchResult, Change, Level, change, difference
from enginesmith.machine import Target
from enginesmith.pipeline.summary import Failure
from enginesmith.values import Value

MIN_LEAD_PERCENT = 3
"""Rounds of one run agree better than separate runs do, so their noise alone is too small."""

Outcome = Literal[
    "best",
    "behind",
    "within noise",
    "misses limits",
    "not comparable",
    "wrong",
    "failed",
    "ruled out",
    "over budget",
]


class Candidate(Value):
    """One form of the recipe that `tune` considered."""

    name: str
    keys: dict[str, Any] = {}
    """What is laid over the recipe, or over its variant of this name, to make the candidate."""
    changes: tuple[str, ...] = ()
    """How it differs from the first candidate, in words."""
    outcome: Outcome | None = None
    """None for a measured candidate, until `choose` has placed it."""
    reason: str = ""
    run: str | None = None
    """The id that `enginesmith report --run` takes."""
    gpus: int = 0
    benchmark: BenchResult | None = None
    gain: Change | None = None
    """Its goodput against the first candidate's, where both could be published."""
    wall_seconds: float = 0
    gpu_seconds: float = 0
    """What it cost beyond what it shares with earlier candidates, whichever run paid that."""

    @property
    def level(self) -> Level | None:
        """The load at which it is compared: its best within the limits, or else its fastest."""
        if self.benchmark is None:
            return None
        fastest = max(self.benchmark.levels, key=lambda level: level.tokens_per_second)
        return self.benchmark.best_level or fastest

    def placed(self, outcome: Outcome, reason: str) -> "Candidate":
        """Return a copy with this outcome."""
        return self.model_copy(update={"outcome": outcome, "reason": reason})


class Tuning(Value):
    """The result of one `tune`. The first candidate is the recipe as it was given."""

    name: str
    variant: str | None = None
    """The variant that was tuned."""
    of_variants: bool = False
    """Whether the candidates are the recipe's own variants, rather than proposed ones."""
    target: Target | None = None
    candidates: tuple[Candidate, ...] = ()
    failure: Failure | None = None

    @property
    def best(self) -> Candidate | None:
        return next((each for each in self.candidates if each.outcome == "best"), None)

    @property
    def gpu_seconds(self) -> float:
        return round(sum(each.gpu_seconds for each in self.candidates), 2)

    @property
    def wall_seconds(self) -> float:
        return round(sum(each.wall_seconds for each in self.candidates), 2)

    @property
    def headline(self) -> str:
        """The choice, in a sentence."""
        if (best := self.best) is None:
            return "No candidate both passed the gate and met the limits."
        if best is self.candidates[0]:
            return f"Keep '{best.name}': no candidate is better by more than the noise."
        start = self.candidates[0]
        if start.outcome in ("behind", "within noise"):
            per_gpu = " per GPU" if best.gpus != start.gpus else ""
            return f"'{best.name}' wins, with {best.gain} goodput{per_gpu} against '{start.name}'."
        return f"'{best.name}' wins. '{start.name}' is out: {start.outcome}."


def lead(new: Candidate, old: Candidate) -> Change | None:
    """Return how one candidate's goodput per GPU differs from another's, if both have any."""
    if not (new.benchmark and old.benchmark and new.level and old.level):
        return None
    if difference(old.benchmark, new.benchmark):
        return None
    share = max(old.gpus, 1) / max(new.gpus, 1)
    rounds = [r.model_copy(update={"goodput": r.goodput * share}) for r in new.level.rounds]
    level = new.level.model_copy(update={"goodput": new.level.goodput * share, "rounds": rounds})
    return change(old.level, level, "goodput")


def choose(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Give every measured candidate its outcome. At most one is the best.

    Only one that could be published competes. They come in turn, and one takes the lead only if
    it is clearly ahead both of the leader and of the first that competes.
    """
    first = next((each.benchmark for each in candidates if each.benchmark), None)
    entered = [_unless_barred(each, first) for each in candidates]
    competing = [each for each in entered if each.outcome is None]
    best = next(iter(competing), None)
    for each in competing[1:]:
        if best and all(_is_clear(lead(each, other)) for other in (best, competing[0])):
            best = each

    def placed(each: Candidate) -> Candidate:
        if each.outcome or best is None:
            return each
        if each is not entered[0] and entered[0].outcome is None:
            return _ranked(each, best).model_copy(update={"gain": lead(each, entered[0])})
        return _ranked(each, best)

    return [*map(placed, entered)]


def _ranked(candidate: Candidate, best: Candidate) -> Candidate:
    if candidate is best:
        return candidate.placed("best", "")
    outcome: Outcome = "behind" if _is_clear(lead(best, candidate)) else "within noise"
    return candidate.placed(outcome, f"{lead(candidate, best)} goodput against '{best.name}'.")


def _unless_barred(candidate: Candidate, first: BenchResult | None) -> Candidate:
    if candidate.outcome:
        return candidate
    assert candidate.benchmark is not None
    if first and (reason := difference(first, candidate.benchmark)):
        return candidate.placed("not comparable", f"It was not compared, because {reason}.")
    if misses := candidate.benchmark.misses:
        return candidate.placed("misses limits", " ".join(misses))
    return candidate


def _is_clear(lead: Change | None) -> bool:
    return lead is not None and lead.beyond_noise and lead.percent >= MIN_LEAD_PERCENT
