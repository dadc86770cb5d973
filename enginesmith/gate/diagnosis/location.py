"""Says where a fault is, from the pattern of errors in a runtime's log-probabilities.

Every part of a model leaves its own pattern when it goes wrong. One pass back through the
reference ranks all the parts. The best few are then really weakened, and one is named only if its
pattern is clearly the runtime's.
"""

from collections.abc import Iterator

import numpy as np

from enginesmith.gate.diagnosis.causes import finding
from enginesmith.gate.judge.log_probs import LogProbs
from enginesmith.gate.judge.scored import ScoredAnswers
from enginesmith.gate.reference.scores import Fault, Floats
from enginesmith.gate.report import Finding

# The block that each probed part is in. Weaker queries stand for any wrong pattern of attention.
_BLOCK_OF = {"attention": "attention", "query": "attention", "mlp": "mlp"}
_CANDIDATES = 6
# A correlation is clear when it is this many standard errors above chance and above the next best.
_ABOVE_CHANCE, _ABOVE_NEXT = 4.7, 1.5
_LEAST_CORRELATION = 0.33
# Answers that have nothing to do with the model's resemble many faults a little.
_LEAST_IF_UNRELATED = 0.5


class Alignments:
    """How well a runtime's errors line up with each part of the model being too strong.

    The unit is a standard deviation of chance. A part that is too weak, or lost, scores below 0.
    """

    def __init__(self, scored: ScoredAnswers, log_probs: LogProbs) -> None:
        weights = zip(scored.continuations, log_probs.weights(scored.scores), strict=True)
        self._slopes = scored.reference.sensitivities(dict(weights))

    def of_blocks(self) -> dict[tuple[int, str], float]:
        """Return the score of every part of the base model, by its layer's number and name."""
        return {part: _score(each) for part, each in self._slopes.items() if part[1] in _BLOCK_OF}

    def of_adapter(self, layer: int | None = None, module: str | None = None) -> float:
        """Return the score of the adapter in one layer, in one module, or as a whole."""
        chosen = [
            slopes
            for (number, name), slopes in self._slopes.items()
            if name not in _BLOCK_OF and layer in (None, number) and module in (None, name)
        ]
        return _score(np.sum(chosen, axis=0)) if chosen else 0.0

    def by_layer(self) -> dict[str, tuple[float, ...]]:
        """Return the size of every layer's score, for the report's plot."""
        layers = range(1 + max((number for number, _ in self._slopes), default=-1))
        if any(name not in _BLOCK_OF for _, name in self._slopes):
            return {"adapter": tuple(round(abs(self.of_adapter(n)), 1) for n in layers)}
        sizes = {block: [0.0 for _ in layers] for block in _BLOCK_OF.values()}
        for (number, name), score in self.of_blocks().items():
            size = sizes[_BLOCK_OF[name]]
            size[number] = max(size[number], round(abs(score), 1))
        return {block: tuple(size) for block, size in sizes.items()}


def locate(scored: ScoredAnswers, log_probs: LogProbs, alignments: Alignments) -> Finding | None:
    """Name the block, or the KV cache, whose pattern of errors the runtime clearly has."""
    pattern, exact = log_probs.pattern(scored.scores), scored.scores
    error = len(pattern) ** -0.5
    least = _LEAST_IF_UNRELATED if log_probs.are_unrelated(exact) else _LEAST_CORRELATION
    correlations: dict[Fault, float] = {}
    for faults in _waves(alignments.of_blocks()):
        found = scored.reference.score_each([(scored.continuations, f, None) for f in faults])
        for fault, scores in zip(faults, found, strict=True):
            correlations[fault] = _cosine(pattern, log_probs.trace(scores, exact))
        best = max(correlations, key=correlations.__getitem__)
        rival = max([0, *(c for fault, c in correlations.items() if _place(fault) != _place(best))])
        if correlations[best] >= max(least, _ABOVE_CHANCE * error, rival + _ABOVE_NEXT * error):
            return _finding(best, correlations[best], rival)
    return None


def _waves(scores: dict[tuple[int, str], float]) -> Iterator[list[Fault]]:
    """Yield the parts that rank best, then MLPs with swapped halves, then the KV cache."""
    ranked = sorted(scores, key=lambda part: -abs(scores[part]))
    close = [part for part in ranked if abs(scores[part]) >= 0.55 * abs(scores[ranked[0]])]
    if chosen := ranked[: min(max(2, len(close)), _CANDIDATES)]:
        yield [Fault(block=part, block_scale=0.5 if scores[part] < 0 else 1.5) for part in chosen]
        weak = [number for number, name in ranked if name == "mlp" and scores[number, name] < 0]
        yield [Fault(swapped_mlp=number) for number in weak[:2]]
    yield [Fault(kv_cache="FP8"), Fault(kv_cache="4-bit")]


def _place(fault: Fault) -> tuple[int, str] | None:
    if fault.swapped_mlp is not None:
        return fault.swapped_mlp, "mlp"
    return fault.block and (fault.block[0], _BLOCK_OF[fault.block[1]])


def _finding(fault: Fault, correlation: float, rival: float) -> Finding:
    evidence = (
        f"The errors in its log-probabilities correlate at {correlation:.2f} with those of a fault "
        f"there, and at {rival:.2f} with those of the next best place."
    )
    if (place := _place(fault)) is None:
        summary = f"The KV cache seems to be quantized to {fault.kv_cache}."
        return finding("kv_cache_quantized", summary, evidence)
    layer, block = place
    name = "MLP" if block == "mlp" else "attention block"
    found = finding("wrong_block", f"The {name} of layer {layer} is not the model's.", evidence)
    return found.model_copy(update={"layer": layer, "block": block})


def _score(slopes: Floats) -> float:
    """Weigh a sum against the spread of its own terms, which by chance have either sign."""
    return _cosine(slopes, np.ones_like(slopes)) * float(np.sqrt(slopes.size))


def _cosine(first: Floats, second: Floats) -> float:
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(first @ second) / lengths if lengths else 0.0
