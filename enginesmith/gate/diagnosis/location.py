"""Says where a fault is, from the pattern of errors in a runtime's log-probabilities.

Every part of a model leaves its own pattern when it goes wrong. One pass back through the
reference ranks all the parts. The best few are then really weakened, and one is named only if its
pattern is clearly the runtime's. Failing that, large faults are tried in every block.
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
_SAMPLE_TOKENS, _LARGE_CANDIDATES = 20, 3
_CACHES = (
    Fault(kv_cache="FP8"),
    Fault(kv_cache="4-bit"),
    Fault(kv_cache="4-bit", kv_rotation="halves"),
    Fault(kv_cache="4-bit", kv_rotation="pairs"),
)
# An engine's own noise flips some of a cache's roundings, so the two patterns agree only in part.
# But there are few caches to try, and each also predicts the size of the errors.
_CACHE_ABOVE_CHANCE, _CACHE_SIZE_RATIO = 3.5, 1.5


class Alignments:
    """How well a runtime's errors line up with each part of the model being too strong.

    The unit is a standard deviation of chance. A part that is too weak, or lost, scores below 0.
    """

    def __init__(self, scored: ScoredAnswers) -> None:
        (self._slopes,) = scored.reference.sensitivities(scored.error_weights())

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
    for faults in _waves(scored, log_probs, alignments.of_blocks()):
        found = scored.reference.score_each([(scored.continuations, f, None) for f in faults])
        traces = {f: log_probs.trace(each, exact) for f, each in zip(faults, found, strict=True)}
        correlations |= {fault: _cosine(pattern, trace) for fault, trace in traces.items()}
        best = max(correlations, key=correlations.__getitem__)
        rival = max([0, *(c for fault, c in correlations.items() if _place(fault) != _place(best))])
        needed = max(least, _ABOVE_CHANCE * error, rival + _ABOVE_NEXT * error)
        if best.kv_cache and best in traces and _are_alike_in_size(pattern, traces[best]):
            needed = max(_CACHE_ABOVE_CHANCE * error, rival + error)
        if correlations[best] >= needed:
            return _finding(best, correlations[best], rival)
    return None


def _waves(
    scored: ScoredAnswers, log_probs: LogProbs, scores: dict[tuple[int, str], float]
) -> Iterator[list[Fault]]:
    """Yield the parts that rank best, swapped MLPs, the KV cache, and then large faults."""
    ranked = sorted(scores, key=lambda part: -abs(scores[part]))
    close = [part for part in ranked if abs(scores[part]) >= 0.55 * abs(scores[ranked[0]])]
    if chosen := ranked[: min(max(2, len(close)), _CANDIDATES)]:
        yield [Fault(block=part, block_scale=0.5 if scores[part] < 0 else 1.5) for part in chosen]
        weak = [number for number, name in ranked if name == "mlp" and scores[number, name] < 0]
        yield [Fault(swapped_mlp=number) for number in weak[:2]]
    yield list(_CACHES)
    if not scored.within_limits:
        yield _likeliest_large_faults(scored, log_probs, [p for p in scores if p[1] != "query"])


def _likeliest_large_faults(
    scored: ScoredAnswers, log_probs: LogProbs, blocks: list[tuple[int, str]]
) -> list[Fault]:
    """Try every block lost, doubled and swapped on a few tokens: slopes do not reach that far."""
    faults = [Fault(block=block, block_scale=scale) for block in blocks for scale in (0, 2)]
    faults += [Fault(swapped_mlp=number) for number, name in blocks if name == "mlp"]
    heads = {index: each.head(_SAMPLE_TOKENS) for index, each in enumerate(scored.continuations)}

    def telling_share(index: int) -> float:
        errors = log_probs.errors({index: scored.scores[index].head(_SAMPLE_TOKENS)})
        return len(errors) / (len(heads[index].prompt_ids) + _SAMPLE_TOKENS)

    index = max(heads, key=telling_share)
    found = scored.reference.score_each([([heads[index]], fault, None) for fault in faults])
    misfits = {
        fault: np.abs(np.nan_to_num(log_probs.errors({index: score}), nan=np.inf)).sum()
        for fault, (score,) in zip(faults, found, strict=True)
    }
    return sorted(faults, key=misfits.__getitem__)[:_LARGE_CANDIDATES]


def _are_alike_in_size(pattern: Floats, trace: Floats) -> bool:
    first, second = np.linalg.norm(pattern), np.linalg.norm(trace)
    return bool(max(first, second) <= _CACHE_SIZE_RATIO * min(first, second))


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
