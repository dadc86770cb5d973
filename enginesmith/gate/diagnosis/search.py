"""Names a fault by scoring the same tokens under a reference with each suspect built in."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from enginesmith.gate.diagnosis import suspects
from enginesmith.gate.diagnosis.causes import finding
from enginesmith.gate.diagnosis.suspects import Suspect
from enginesmith.gate.judge.protocol import Vocabulary
from enginesmith.gate.judge.rules import EVIDENCE, QUANTIZED_MARGIN, Judge
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Continuation, Fault, Floats, Precision, Score
from enginesmith.gate.report import Finding

# A suspect this much better than "no fault", and within the limits, ends the search.
_CONCLUSIVE = 10 * EVIDENCE
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class EngineUnderTest:
    """What the gate knows of the engine on trial."""

    vocabulary: Vocabulary
    precision: Precision
    tp_size: int = 1
    adapters: tuple[str, ...] = ()
    has_merged: bool = False
    tolerance: float = 1.0

    @property
    def margin(self) -> float:
        return self.tolerance * (QUANTIZED_MARGIN if self.precision.quantization else 1)


class ScoredAnswers:
    """One group's answers, their scores with no fault, and the limits that their noise sets."""

    def __init__(
        self,
        continuations: Sequence[Continuation],
        reference: ReferenceModel,
        engine: EngineUnderTest,
    ) -> None:
        self.continuations, self._reference, self._engine = continuations, reference, engine
        self.scores = reference.score(continuations)
        self.judge = Judge(
            continuations, reference.noise(continuations, engine.precision), engine.margin
        )
        self.within_limits = self.judge.accepts(self.scores)
        self._surprise = self.judge.surprise(dict(enumerate(self.scores)))
        self._worst_first = sorted(
            range(len(continuations)), key=lambda index: -self._excess(index).max()
        )

    def worst_token(self, index: int) -> int:
        return int(self._excess(index).argmax())

    def rules_out(self, suspect: Suspect) -> bool:
        """Whether the tokens show that this fault is absent."""
        bound = self._surprise + EVIDENCE
        return any(
            self.judge.surprise(self._score(suspect, part)) >= bound for part in self._parts()[1:]
        )

    def shows(self, adapter: str) -> bool:
        """Whether its own continuations rule out the base model."""
        own = {
            i: continuation
            for i, continuation in enumerate(self.continuations)
            if continuation.adapter == adapter
        }
        if not own:
            return False
        bound = self.judge.surprise({index: self.scores[index] for index in own}) + EVIDENCE
        return self.judge.surprise(self._score(suspects.NOT_APPLIED, own)) >= bound

    def hidden_fault(self) -> Finding | None:
        """Within the limits, a fault can still show by explaining which way near-ties fell."""
        if self._engine.precision.quantization or self._surprise < EVIDENCE:
            return None  # with so little to explain, no suspect can win
        if self.judge.is_unusual(self.scores):
            return self._search(self._all_suspects())
        shapes = [self._reference.adapter_shape(name) for name in self._adapters()]
        scales = map(suspects.scale_suspect, (0.5, 2) if shapes else ())
        cheap = [*suspects.module_suspects(shapes), *scales]
        found = self._search([suspects.NOT_APPLIED, *cheap])
        return found and self._search(self._all_suspects())

    def explain(self) -> Finding:
        """The cause of tokens that are outside the limits."""
        if found := self._stop_fault() or self._search(self._all_suspects()):
            return found
        measured = self.judge.measure(self.scores)
        return finding(
            "unexplained",
            "The answers differ from the model's; unexplained, as no suspect fits.",
            f"Regret reaches {measured.max_regret:.3g} (limit {measured.token_limit:.2g}) and "
            f"averages {measured.mean_regret:.2g} (limit {measured.mean_limit:.2g}).",
        )

    def _stop_fault(self) -> Finding | None:
        """Every token is right, but answers end where the reference goes on."""
        pairs = list(zip(self.continuations, self.scores, strict=True))
        bad = [self.judge.bad_tokens(index, score) for index, score in enumerate(self.scores)]
        cut = [(*pair, at) for pair, at in zip(pairs, bad, strict=True) if at]
        if not cut or any(at != [len(continuation.output_ids)] for continuation, _, at in cut):
            return None
        lengths = sorted({len(continuation.output_ids) for continuation, _, _ in cut})
        evidence = (
            f"{len(cut)} of {len(pairs)} answers are right but end after "
            f"{', '.join(map(str, lengths))} tokens, where the model goes on."
        )
        next_ids = {int(score.rivals[-1, 0]) for _, score, _ in cut}
        written = {id_ for each in self.continuations if each.end_ids for id_ in each.output_ids}
        if len(next_ids) == 1 and len(lengths) > 1 and not next_ids & written:
            summary = f"The runtime takes id {next_ids.pop()} for EOS, which it is not."
            return finding("wrong_eos", summary, evidence)
        return finding("early_stop", "The runtime stops early.", evidence)

    def _adapters(self) -> list[str]:
        return sorted(
            {continuation.adapter for continuation in self.continuations if continuation.adapter}
        )

    def _all_suspects(self) -> Iterator[Suspect]:
        engine = self._engine
        shapes = [self._reference.adapter_shape(name) for name in self._adapters()]
        yield suspects.NOT_APPLIED
        if engine.has_merged:
            yield suspects.NOT_MERGED
        yield from suspects.swap_suspects(engine.adapters)
        if shapes:
            yield from suspects.slicing_suspects(engine.tp_size)
        yield from suspects.prompt_suspects(engine.vocabulary.tokens.bos_id)
        yield from map(suspects.setting_suspect, self._reference.setting_faults())
        if shapes:
            yield from suspects.module_suspects(shapes)
            yield from map(suspects.scale_suspect, self._likely_scales(shapes[0].scaling))
            yield from suspects.layer_suspects(shapes)

    def _likely_scales(self, scaling: float) -> Iterator[float]:
        """The usual slips, then a search on two answers, then a finer one on all of them."""
        usual = [scale for scale in dict.fromkeys((0.5, 2.0, 1 / scaling, scaling)) if scale != 1]
        yield from usual
        _, few, _, everything = self._parts()

        def misfit(part: Mapping[int, Continuation], scale: float) -> float:
            scores = self._reference.score(list(part.values()), Fault(scale=scale))
            leads = np.concatenate([score.leads[:, 0] for score in scores])
            return float(np.logaddexp(0, np.nan_to_num(leads, nan=1e9) / self.judge.floor).sum())

        steps = sorted({0.0, 1.0, *usual, 4 * max(usual)})
        at = min(range(1, len(steps) - 1), key=lambda index: misfit(few, steps[index]))
        best = _minimum(partial(misfit, few), steps[at - 1], steps[at + 1], 8)
        if misfit(few, best) < misfit(few, 1) / 2:
            yield best
            yield _minimum(partial(misfit, everything), 0.9 * best, 1.1 * best, 8)

    def _search(self, candidates: Iterable[Suspect]) -> Finding | None:
        """The suspect that explains the tokens best, if it beats "no fault" and fits the limits."""
        best, bound = None, self._surprise - EVIDENCE
        for suspect in candidates:
            # A faint adapter or a tiny scale can fit a missing adapter better by chance.
            lead = EVIDENCE if best and best[0] is suspects.NOT_APPLIED else 0
            if scores := self._survives(suspect, bound - lead):
                best, bound = (suspect, scores), self.judge.surprise(dict(enumerate(scores)))
                if self._surprise - bound > _CONCLUSIVE and not self.judge.is_unusual(scores):
                    break
        if best is None:
            return None
        suspect, scores = best
        before, after = self.judge.measure(self.scores), self.judge.measure(scores)
        return finding(
            suspect.cause,
            suspect.summary,
            f"With that fault built into the reference, the largest regret falls from "
            f"{before.max_regret:.3g} to {after.max_regret:.2g} and the mean from "
            f"{before.mean_regret:.2g} to {after.mean_regret:.2g} "
            f"(log-likelihood ratio {self._surprise - bound:,.0f}).",
        )

    def _survives(self, suspect: Suspect, bound: float) -> list[Score] | None:
        """Most suspects fail on the worst token alone, which takes a fraction of a pass."""
        for part in self._parts():
            scores = self._score(suspect, part)
            if any(self.judge.bad_tokens(index, score) for index, score in scores.items()):
                return None
            if not self.judge.surprise(scores) < bound:  # also drops a suspect that gives NaN
                return None
        ordered = [scores[index] for index in range(len(self.continuations))]
        return ordered if self.judge.accepts(ordered) else None

    def _parts(self) -> list[dict[int, Continuation]]:
        """Ever more of the continuations, by index: one bad token, two answers, half, and all."""

        def end(index: int) -> int:
            bad = self.judge.bad_tokens(index, self.scores[index])
            return (bad[0] if bad else self.worst_token(index)) + 1

        def cost(index: int) -> int:
            return len(self.continuations[index].prompt_ids) + end(index)

        order = self._worst_first
        failing = [index for index in order if self.judge.bad_tokens(index, self.scores[index])]
        probe = min(failing or order[:1], key=cost)
        order = [probe, *(index for index in order if index != probe)]
        sizes = (2, max(2, len(order) // 2 + 1), len(order))
        whole = [{index: self.continuations[index] for index in order[:size]} for size in sizes]
        return [{probe: self.continuations[probe].head(end(probe))}, *whole]

    def _score(self, suspect: Suspect, part: Mapping[int, Continuation]) -> dict[int, Score]:
        continuations = [
            suspect.rewrite(each) if suspect.rewrite else each for each in part.values()
        ]
        return dict(zip(part, self._reference.score(continuations, suspect.fault), strict=True))

    def _excess(self, index: int) -> Floats:
        return self.scores[index].regrets / self.judge.limits[index]


def _minimum(function: Callable[[float], float], low: float, high: float, steps: int) -> float:
    """Golden-section search."""
    best = low + _GOLDEN * (high - low)
    least = function(best)
    for _ in range(steps):
        other = low + high - best
        if (value := function(other)) < least:
            best, other, least = other, best, value
        low, high = (low, other) if best < other else (other, high)
    return best
