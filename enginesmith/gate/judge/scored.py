"""One group's answers, scored by the reference, and the limits that their own noise sets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from enginesmith.gate.diagnosis.suspects import NOT_APPLIED, Suspect
from enginesmith.gate.judge.protocol import Vocabulary
from enginesmith.gate.judge.rules import EVIDENCE, QUANTIZED_MARGIN, Judge, gap_noise
from enginesmith.gate.reference.model import ReferenceModel, Weights
from enginesmith.gate.reference.scores import Continuation, Floats, Precision, Score

Part = Mapping[int, Continuation]
"""Some of a group's continuations, or their first tokens, by their place in the group."""


@dataclass(frozen=True)
class EngineUnderTest:
    """What the gate knows of the engine whose answers it judges."""

    vocabulary: Vocabulary
    precision: Precision
    tp_size: int = 1
    adapters: tuple[str, ...] = ()
    has_merged: bool = False
    tolerance: float = 1.0
    uses_log_probs: bool = True

    @property
    def margin(self) -> float:
        """The factor on the measured noise floor."""
        return self.tolerance * (QUANTIZED_MARGIN if self.precision.quantization else 1)


class ScoredAnswers:
    """Holds the scores with no fault, and weighs scores with a suspected fault against them."""

    def __init__(
        self,
        continuations: Sequence[Continuation],
        log_probs: Sequence[Floats],
        reference: ReferenceModel,
        engine: EngineUnderTest,
    ) -> None:
        """`log_probs` holds the runtime's own for each choice, with NaN where it gave none."""
        self.continuations, self.reference, self.engine = continuations, reference, engine
        self.scores, rounded = reference.score_with_rounding(continuations, engine.precision)
        self.judge = Judge(continuations, gap_noise(self.scores, rounded), engine.margin)
        if engine.uses_log_probs:
            self.judge.add_log_probs(log_probs, self.scores, rounded)
        self.within_limits = self.judge.accepts(self.scores)
        self.surprise = self.judge.surprise(dict(enumerate(self.scores)))

    def error_weights(self) -> Weights:
        """Return the sum of log-probabilities that follows the pattern of the runtime's errors."""
        assert self.judge.log_probs
        return dict(zip(self.continuations, self.judge.log_probs.weights(self.scores), strict=True))

    def bad_tokens(self, index: int) -> list[int]:
        """Return the places in one answer where regret is over its limit."""
        return self.judge.bad_tokens(index, self.scores[index])

    def worst_token(self, index: int) -> int:
        """Return the place in one answer where regret is the greatest share of its limit."""
        return int(self._excess(index).argmax())

    def rules_out(self, suspect: Suspect) -> bool:
        """Tell whether the answers show that a fault is absent."""
        return any(self._refutes(self.score([suspect], part)[0]) for part in self.parts()[1:])

    def unseen_adapters(self, adapters: Iterable[str]) -> list[str]:
        """Return the adapters whose own answers do not rule out the base model."""
        (without,) = self.score([NOT_APPLIED], dict(enumerate(self.continuations)))
        own = {
            name: {i: without[i] for i in without if self.continuations[i].adapter == name}
            for name in adapters
        }
        return [name for name, scores in own.items() if not scores or not self._refutes(scores)]

    def score(self, suspects: Sequence[Suspect], part: Part) -> list[dict[int, Score]]:
        """Score a part of the answers under each suspect."""
        tasks = [(list(map(each.rewrite, part.values())), each.fault, None) for each in suspects]
        return [dict(zip(part, found, strict=True)) for found in self.reference.score_each(tasks)]

    def parts(self) -> list[Part]:
        """Return ever more of the answers: up to one bad token, two answers, half, and all."""

        def end(index: int) -> int:
            return min(self.bad_tokens(index), default=self.worst_token(index)) + 1

        def cost(index: int) -> int:
            return len(self.continuations[index].prompt_ids) + end(index)

        order = sorted(range(len(self.scores)), key=lambda index: -self._excess(index).max())
        probe = min([index for index in order if self.bad_tokens(index)] or order[:1], key=cost)
        order = [probe, *(index for index in order if index != probe)]
        sizes = (2, max(2, len(order) // 2 + 1), len(order))
        whole = [{index: self.continuations[index] for index in order[:size]} for size in sizes]
        return [{probe: self.continuations[probe].head(end(probe))}, *whole]

    def _refutes(self, scores: Mapping[int, Score]) -> bool:
        healthy = self.judge.surprise({index: self.scores[index] for index in scores})
        return self.judge.surprise(scores) >= healthy + EVIDENCE

    def _excess(self, index: int) -> Floats:
        return self.scores[index].regrets / self.judge.limits[index]
