"""Names a fault by scoring the same tokens under a reference with each suspect built in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np

from enginesmith.engine.runtime import Request
from enginesmith.gate.diagnosis import suspects
from enginesmith.gate.diagnosis.causes import UNEXPLAINED_ADAPTER, finding
from enginesmith.gate.diagnosis.location import Alignments, locate
from enginesmith.gate.diagnosis.suspects import Suspect
from enginesmith.gate.judge.rules import EVIDENCE
from enginesmith.gate.judge.scored import Part, ScoredAnswers
from enginesmith.gate.reference.scores import Score
from enginesmith.gate.report import Finding

# A suspect this much better than "no fault", and within the limits, ends the search.
_CONCLUSIVE = 10 * EVIDENCE
# A part of an adapter is worth a pass if the errors line up with its loss by this many deviations.
_PROMISING = 2
_SHORTLIST = 10
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class _Match:
    suspect: Suspect
    scores: list[Score]
    surprise: float


class Diagnosis:
    """Looks for the cause of one group's answers. Each wave of suspects shares its sweeps."""

    def __init__(self, scored: ScoredAnswers, requests: Sequence[Request]) -> None:
        self._scored, self._judge, self._requests = scored, scored.judge, requests
        names = sorted({each.adapter for each in scored.continuations if each.adapter})
        self._shapes = [scored.reference.adapter_shape(name) for name in names]
        one_model = len({each.adapter for each in scored.continuations}) == 1
        self._can_align = one_model and self._judge.log_probs is not None

    def explain(self) -> Finding:
        """Return the cause of answers that are outside the limits."""
        stop = _stop_fault(self._scored)
        # A fault that moves every log-probability can also tip a near-tie towards the end id.
        if stop and not (self._judge.log_probs and self._judge.is_unusual(self._scored.scores)):
            return stop
        if found := self._search(self._every_wave()) or self._locate() or stop:
            return found
        found = finding(
            "unexplained",
            "The answers differ from the model's; unexplained, as no suspect fits.",
            self._judge.measure(self._scored.scores).describe(),
        )
        if self._shapes:
            found = found.model_copy(update={"fix": UNEXPLAINED_ADAPTER})
        return self._with_plot(found)

    def hidden_fault(self) -> Finding | None:
        """Return a fault that stays within the limits, yet explains the answers' small errors."""
        scored = self._scored
        if scored.engine.precision.quantization and not self._judge.log_probs:
            return None  # the floor is too rough a guess to weigh near-ties by
        if scored.surprise < EVIDENCE:
            return None  # with so little to explain, no suspect can win
        if self._judge.is_unusual(scored.scores):
            return self._search(self._every_wave()) or self._locate()
        if not self._shapes:
            return None
        if self._can_align:
            return self._search(self._promising_waves())
        if self._judge.log_probs:
            return None  # in a mixed batch's few tokens, a fault that shows makes them unusual
        scales = map(suspects.scale_suspect, (0.5, 2))
        cheap = [suspects.NOT_APPLIED, *suspects.module_suspects(self._shapes), *scales]
        return self._search(iter([cheap])) and self._search(self._every_wave())

    @cached_property
    def _alignments(self) -> Alignments:
        return Alignments(self._scored)

    def _locate(self) -> Finding | None:
        if not (self._can_align and self._judge.log_probs) or self._shapes:
            return None
        found = locate(self._scored, self._judge.log_probs, self._alignments)
        return found and self._with_plot(found)

    def _with_plot(self, found: Finding) -> Finding:
        scores = self._alignments.by_layer() if self._can_align else {}
        return found.model_copy(update={"scores_by_layer": scores})

    def _every_wave(self) -> Iterator[list[Suspect]]:
        engine, shapes = self._scored.engine, self._shapes
        tokens = engine.vocabulary.tokens
        yield [suspects.NOT_APPLIED, *([suspects.NOT_MERGED] if engine.has_merged else [])]
        yield [
            *suspects.swap_suspects(engine.adapters),
            *suspects.slicing_suspects(engine.tp_size if shapes else 1),
            *suspects.prompt_suspects(tokens.bos_id),
            *suspects.template_suspects(self._requests, tokens),
            *map(suspects.setting_suspect, self._scored.reference.setting_faults()),
        ]
        if not shapes:
            return
        if self._can_align:
            yield from self._promising_waves()
        yield [*suspects.module_suspects(shapes), *map(suspects.scale_suspect, self._usual_scales)]
        yield from self._fitted_scales()
        yield suspects.layer_suspects(shapes)

    def _promising_waves(self) -> Iterator[list[Suspect]]:
        """Yield the faults of an adapter that the errors line up with.

        Its layers and modules pull in much the same direction, so the ranking is only a shortlist.
        """
        every = [*suspects.layer_suspects(self._shapes), *suspects.module_suspects(self._shapes)]
        losses = {
            each: -self._alignments.of_adapter(each.fault.lost_layer, each.fault.lost_module)
            for each in every
        }
        ranked = sorted(every, key=lambda each: -losses[each])
        best = losses[ranked[0]]
        wave = [each for each in ranked[:_SHORTLIST] if losses[each] >= max(_PROMISING, 0.4 * best)]
        if abs(self._alignments.of_adapter()) >= max(1.5 * _PROMISING, 0.85 * best):
            yield [suspects.NOT_APPLIED]
            wave += map(suspects.scale_suspect, self._usual_scales)
            wave += chain.from_iterable(self._fitted_scales())
        yield wave

    @property
    def _usual_scales(self) -> list[float]:
        scaling = self._shapes[0].scaling
        return [scale for scale in dict.fromkeys((0.5, 2.0, 1 / scaling, scaling)) if scale != 1]

    def _fitted_scales(self) -> Iterator[list[Suspect]]:
        """Search for the adapter's scale on two answers, then more finely on all of them."""
        _, few, _, everything = self._scored.parts()

        def misfit(part: Part, scale: float) -> float:
            (scores,) = self._scored.score([suspects.scale_suspect(scale)], part)
            if self._judge.log_probs and len(errors := self._judge.log_probs.errors(scores)):
                return float(np.abs(np.nan_to_num(errors, nan=1e9)).sum())
            leads = np.concatenate([score.leads[:, 0] for score in scores.values()])
            return float(np.logaddexp(0, np.nan_to_num(leads, nan=1e9) / self._judge.floor).sum())

        steps = sorted({0.0, 1.0, *self._usual_scales, 4 * max(self._usual_scales)})
        at = min(range(1, len(steps) - 1), key=lambda index: misfit(few, steps[index]))
        best = _minimum(partial(misfit, few), steps[at - 1], steps[at + 1], 8)
        if misfit(few, best) < 0.8 * misfit(few, 1):
            yield [suspects.scale_suspect(best)]
            finer = partial(misfit, few if self._judge.log_probs else everything)
            yield [suspects.scale_suspect(_minimum(finer, 0.9 * best, 1.1 * best, 10))]

    def _search(self, waves: Iterator[list[Suspect]]) -> Finding | None:
        """Return the suspect that explains the answers best, if it beats "no fault" and fits."""
        scored, best = self._scored, None
        for wave in waves:
            bound = best.surprise if best else scored.surprise - EVIDENCE
            if best and best.suspect is suspects.NOT_APPLIED:
                bound -= EVIDENCE  # a faint adapter or a tiny scale can fit better by chance
            best = min(self._matches(wave, bound), key=lambda each: each.surprise, default=best)
            if best and not self._judge.is_unusual(best.scores):
                # Log-probabilities that are back at the floor leave nothing for another to explain.
                lead = EVIDENCE if self._judge.log_probs else _CONCLUSIVE
                if scored.surprise - best.surprise > lead:
                    break
        if best is None:
            return None
        before, after = self._judge.measure(scored.scores), self._judge.measure(best.scores)
        evidence = (
            f"With that fault built into the reference, {before.describe_change(after)} "
            f"(log-likelihood ratio {scored.surprise - best.surprise:,.0f})."
        )
        found = finding(best.suspect.cause, best.suspect.summary, evidence)
        if (layer := best.suspect.fault.lost_layer) is not None:
            return self._with_plot(found.model_copy(update={"layer": layer}))
        return found

    def _matches(self, wave: list[Suspect], bound: float) -> list[_Match]:
        """Try suspects on ever more of the answers. Most fail within a fraction of a pass."""
        matches: list[_Match] = []
        scored = self._scored
        has_bad_token = any(map(scored.bad_tokens, range(len(scored.scores))))
        for part in scored.parts()[0 if has_bad_token else 1 :]:
            tried = [
                _Match(suspect, [scores[index] for index in sorted(scores)], surprise)
                for suspect, scores in zip(wave, scored.score(wave, part), strict=True)
                if (surprise := self._judge.surprise(scores)) < bound  # which NaN never is
                and not self._judge.rejects_part(scores)
            ]
            # The true fault hardly ever explains even a part much worse than a rival does.
            healthy = {i: scored.scores[i].head(len(each)) for i, each in part.items()}
            least = min([self._judge.surprise(healthy), *(match.surprise for match in tried)])
            matches = [match for match in tried if match.surprise < least + EVIDENCE / 2]
            wave = [match.suspect for match in matches]
        return [match for match in matches if self._judge.accepts(match.scores)]


def _stop_fault(scored: ScoredAnswers) -> Finding | None:
    """Explain answers in which every token is right, but which end where the model goes on."""
    answers = scored.continuations
    cut = [index for index in range(len(answers)) if scored.bad_tokens(index)]
    if not cut or any(scored.bad_tokens(i) != [len(answers[i].output_ids)] for i in cut):
        return None
    lengths = sorted({len(answers[index].output_ids) for index in cut})
    evidence = (
        f"{len(cut)} of {len(answers)} answers are right but end after "
        f"{', '.join(map(str, lengths))} tokens, where the model goes on."
    )
    next_ids = {int(scored.scores[index].rivals[-1, 0]) for index in cut}
    written = {id_ for each in answers if each.end_ids for id_ in each.output_ids}
    if len(next_ids) == 1 and len(lengths) > 1 and not next_ids & written:
        summary = f"The runtime takes id {next_ids.pop()} for EOS, which it is not."
        return finding("wrong_eos", summary, evidence)
    return finding("early_stop", "The runtime stops early.", evidence)


def _minimum(function: Callable[[float], float], low: float, high: float, steps: int) -> float:
    """Find where a function is least, by golden-section search."""
    best = low + _GOLDEN * (high - low)
    least = function(best)
    for _ in range(steps):
        other = low + high - best
        if (value := function(other)) < least:
            best, other, least = other, best, value
        low, high = (low, other) if best < other else (other, high)
    return best
