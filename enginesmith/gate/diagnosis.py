"""Names a fault by scoring the same tokens under a reference with each suspect built in."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from enginesmith.gate import suspects
from enginesmith.gate.causes import finding
from enginesmith.gate.conduct import Vocabulary
from enginesmith.gate.judge import EVIDENCE, QUANTIZED_MARGIN, Judge
from enginesmith.gate.reference import Reference
from enginesmith.gate.report import Finding
from enginesmith.gate.scores import Fault, Floats, Passage, Precision, Score
from enginesmith.gate.suspects import Suspect

# A suspect this much better than "no fault", and within the limits, ends the search.
_CONCLUSIVE = 10 * EVIDENCE
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Subject:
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


class Inquiry:
    """Some passages, their scores with no fault, and the limits that their noise floor sets."""

    def __init__(self, passages: Sequence[Passage], reference: Reference, subject: Subject) -> None:
        self.passages, self._reference, self._subject = passages, reference, subject
        self.scores = reference.score(passages)
        self.judge = Judge(passages, reference.noise(passages, subject.precision), subject.margin)
        self.within_limits = self.judge.accepts(self.scores)
        self._surprise = self.judge.surprise(dict(enumerate(self.scores)))
        self._worst_first = sorted(
            range(len(passages)), key=lambda index: -self._excess(index).max()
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
        """Whether its own passages rule out the base model."""
        own = {i: passage for i, passage in enumerate(self.passages) if passage.adapter == adapter}
        if not own:
            return False
        bound = self.judge.surprise({index: self.scores[index] for index in own}) + EVIDENCE
        return self.judge.surprise(self._score(suspects.NOT_APPLIED, own)) >= bound

    def hidden_fault(self) -> Finding | None:
        """Within the limits, a fault can still show by explaining which way near-ties fell."""
        if self._subject.precision.quantization or self._surprise < EVIDENCE:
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
        pairs = list(zip(self.passages, self.scores, strict=True))
        bad = [self.judge.bad_tokens(index, score) for index, score in enumerate(self.scores)]
        cut = [(*pair, at) for pair, at in zip(pairs, bad, strict=True) if at]
        if not cut or any(at != [len(passage.output_ids)] for passage, _, at in cut):
            return None
        lengths = sorted({len(passage.output_ids) for passage, _, _ in cut})
        evidence = (
            f"{len(cut)} of {len(pairs)} answers are right but end after "
            f"{', '.join(map(str, lengths))} tokens, where the model goes on."
        )
        next_ids = {int(score.rivals[-1, 0]) for _, score, _ in cut}
        written = {id_ for each in self.passages if each.end_ids for id_ in each.output_ids}
        if len(next_ids) == 1 and len(lengths) > 1 and not next_ids & written:
            summary = f"The runtime takes id {next_ids.pop()} for EOS, which it is not."
            return finding("wrong_eos", summary, evidence)
        return finding("early_stop", "The runtime stops early.", evidence)

    def _adapters(self) -> list[str]:
        return sorted({passage.adapter for passage in self.passages if passage.adapter})

    def _all_suspects(self) -> Iterator[Suspect]:
        subject = self._subject
        shapes = [self._reference.adapter_shape(name) for name in self._adapters()]
        yield suspects.NOT_APPLIED
        if subject.has_merged:
            yield suspects.NOT_MERGED
        yield from suspects.swap_suspects(subject.adapters)
        if shapes:
            yield from suspects.slicing_suspects(subject.tp_size)
        yield from suspects.prompt_suspects(subject.vocabulary.tokens.bos_id)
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

        def misfit(part: Mapping[int, Passage], scale: float) -> float:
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
        ordered = [scores[index] for index in range(len(self.passages))]
        return ordered if self.judge.accepts(ordered) else None

    def _parts(self) -> list[dict[int, Passage]]:
        """Ever more of the passages, by index: one bad token, two answers, half, and all."""

        def end(index: int) -> int:
            bad = self.judge.bad_tokens(index, self.scores[index])
            return (bad[0] if bad else self.worst_token(index)) + 1

        def cost(index: int) -> int:
            return len(self.passages[index].prompt_ids) + end(index)

        order = self._worst_first
        failing = [index for index in order if self.judge.bad_tokens(index, self.scores[index])]
        probe = min(failing or order[:1], key=cost)
        order = [probe, *(index for index in order if index != probe)]
        sizes = (2, max(2, len(order) // 2 + 1), len(order))
        whole = [{index: self.passages[index] for index in order[:size]} for size in sizes]
        return [{probe: self.passages[probe].head(end(probe))}, *whole]

    def _score(self, suspect: Suspect, part: Mapping[int, Passage]) -> dict[int, Score]:
        passages = [suspect.rewrite(each) if suspect.rewrite else each for each in part.values()]
        return dict(zip(part, self._reference.score(passages, suspect.fault), strict=True))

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
