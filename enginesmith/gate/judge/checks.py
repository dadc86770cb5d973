"""Turns what a runtime recorded for one group into that group's checks and finding."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from enginesmith.engine.runtime import Answer, Recording, Request
from enginesmith.gate import suite
from enginesmith.gate.diagnosis import suspects
from enginesmith.gate.diagnosis.causes import explain_failure, finding
from enginesmith.gate.diagnosis.search import Diagnosis
from enginesmith.gate.judge.protocol import continuation_of, log_probs_of, protocol_error
from enginesmith.gate.judge.samples import coverage, end_coverage, prompt_text, token_texts
from enginesmith.gate.judge.scored import EngineUnderTest, ScoredAnswers
from enginesmith.gate.prompts import differs_by_date
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Continuation, Floats
from enginesmith.gate.report import Check, Finding, GroupResult, Sample, Status, worst
from enginesmith.gate.suite import Group

MERGED, CLEAN_EXIT = "merged adapters", "clean exit"

Marks = dict[int, int | None]
"""The first bad token of each wrong answer, or None if only its log-probabilities are wrong."""


@dataclass
class _Case:
    """One request, with its answer and what is wrong with that on its face."""

    request: Request
    answer: Answer | None
    problem: Finding | None
    index: int | None = None
    """The place of its continuation among those scored, if it has tokens to score."""

    @property
    def could_not_run(self) -> bool:
        """An error may be the machine's fault; NaN is always the engine's."""
        failed = self.answer is None or self.answer.finish_reason == "error"
        return failed and not (self.problem and self.problem.cause == "non_finite")


def judge_group(
    group: Group,
    recording: Recording,
    reference: ReferenceModel,
    engine: EngineUnderTest,
    *,
    takes_text: bool = False,
    diagnose: bool = True,
) -> GroupResult:
    """Judge one group's answers. Without `diagnose` no suspects are tried."""
    cases, scored = _read_answers(group, recording, reference, engine, takes_text)
    problems = sorted((case for case in cases if case.problem), key=lambda c: c.could_not_run)
    found = problems[0].problem if problems else None
    tokens_wrong = scored is not None and not scored.within_limits
    if scored and diagnose and not (problems and not problems[0].could_not_run):
        diagnosis = Diagnosis(scored, group.requests)
        explained = diagnosis.explain() if tokens_wrong else diagnosis.hidden_fault()
        found, tokens_wrong = explained or found, explained is not None

    by_check = defaultdict(list)
    for case in cases:
        by_check[suite.check_of(case.request)].append(case)
    marks = _wrong_answers(scored) if scored and tokens_wrong else {}
    checks = [
        _check(name, members, cases, group, scored, marks, engine)
        for name, members in by_check.items()
    ]
    if scored and worst(check.status for check in checks) == "passed":
        checks, found = _require_effect(group, checks, cases, scored, engine)
    if not found and (unproven := [c.name for c in checks if c.status == "not_shown"]):
        evidence = f"No token is known of the answers to: {', '.join(unproven)}."
        found = finding("no_tokens", "Some answers had no token to judge.", evidence)
    checks += [
        Check(name=name, status="skipped", detail=why) for name, why in group.skipped.items()
    ]
    drafted = sum(case.answer.drafted_tokens for case in cases if case.answer)
    accepted = sum(case.answer.accepted_tokens for case in cases if case.answer)
    return GroupResult(
        name=group.name,
        checks=tuple(checks),
        measurement=scored.judge.measure(scored.scores) if scored else None,
        finding=found,
        acceptance_rate=accepted / drafted if drafted else None,
    )


def align_together(
    group_answers: Iterable[tuple[Group, Recording]],
    reference: ReferenceModel,
    engine: EngineUnderTest,
) -> None:
    """Do at once the pass back through the reference that each runtime's adapter check needs."""
    read = (_read_answers(*each, reference, engine)[1] for each in group_answers)
    reference.sensitivities(*(s.error_weights() for s in read if s and s.judge.log_probs))


def with_failed_exit(result: GroupResult, recording: Recording) -> GroupResult:
    """Add a failed check for a runtime that answered every request, then crashed or hung."""
    found = explain_failure(str(recording.failure), recording.log)
    check = Check(name=CLEAN_EXIT, status="could_not_run", detail=found.evidence)
    changes = {"checks": (*result.checks, check), "finding": result.finding or found}
    return result.model_copy(update=changes)


def not_judged(group: Group, found: Finding) -> GroupResult:
    """Return the result of a group that the reference could not score."""
    names = dict.fromkeys(map(suite.check_of, group.requests)) or [suite.QUALITY] * bool(
        group.texts
    )
    checks = [Check(name=name, status="could_not_run", detail=found.summary) for name in names]
    return GroupResult(name=group.name, checks=tuple(checks), finding=found)


def _read_answers(
    group: Group,
    recording: Recording,
    reference: ReferenceModel,
    engine: EngineUnderTest,
    takes_text: bool = False,
) -> tuple[list[_Case], ScoredAnswers | None]:
    """Match each request with its answer, and score those that have tokens."""
    answers = {answer.id: answer for answer in recording.answers}
    died = explain_failure(recording.failure or "it left a request unanswered", recording.log)
    cases: list[_Case] = []
    continuations: list[Continuation] = []
    log_probs: list[Floats] = []
    for request in group.requests:
        if (answer := answers.get(request.id)) is None:
            cases.append(_Case(request, None, died))
            continue
        if differs_by_date(request, answer.prompt_ids, engine.vocabulary.tokens):
            summary = "The date in the chat template changed before the answers were judged."
            stale = finding("date_changed", summary, f"{request.id} was asked with another date.")
            cases.append(_Case(request, None, stale))
            continue
        case = _Case(
            request, answer, protocol_error(request, answer, engine.vocabulary, takes_text)
        )
        if continuation := continuation_of(request, answer, engine.vocabulary):
            case.index = len(continuations)
            continuations.append(continuation)
            log_probs.append(log_probs_of(answer, continuation))
        cases.append(case)
    if not continuations:
        return cases, None
    return cases, ScoredAnswers(continuations, log_probs, reference, engine)


def _wrong_answers(scored: ScoredAnswers) -> Marks:
    """Mark the answers that break a limit or, where only their sum does, those that add most."""
    log_probs, scores = scored.judge.log_probs, dict(enumerate(scored.scores))
    marks: Marks = {i: None for i in scores if log_probs and log_probs.exceeds({i: scores[i]})}
    marks |= {i: bad[0] for i in scores if (bad := scored.bad_tokens(i))}
    if not marks and log_probs:
        sizes = {i: log_probs.size({i: scores[i]}) for i in scores}
        marks = {i: None for i in scores if sizes[i] >= median(sizes.values())}
    return marks or {i: scored.worst_token(i) for i in scores if scores[i].regrets.any()}


def _check(
    name: str,
    members: Sequence[_Case],
    cases: Sequence[_Case],
    group: Group,
    scored: ScoredAnswers | None,
    marks: Marks,
    engine: EngineUnderTest,
) -> Check:
    samples = tuple(_sample(case, scored, marks, engine) for case in members)
    wrong = [c for c in members if c.index in marks or (c.problem and not c.could_not_run)]
    failed = wrong or [case for case in members if case.could_not_run]
    if not failed and name == suite.END_IDS and scored:
        reached = {score.end_id for score in scored.scores if score.end_id is not None}
        detail = end_coverage(members[0].request.end_ids, reached)
        seen: Status = "passed" if reached else "skipped"
        return Check(name=name, status=seen, detail=detail, samples=samples)
    if not failed and all(case.index is None for case in members):
        detail = "no token could be judged"
        return Check(name=name, status="not_shown", detail=detail, samples=samples)
    if not failed:
        answers = {case.request.id: case.answer for case in cases if case.answer}
        return Check(
            name=name, status="passed", detail=coverage(name, group, answers), samples=samples
        )
    status: Status = "wrong" if wrong else "could_not_run"
    detail = f"{len(failed)} of {len(members)} {'wrong' if wrong else 'not answered'}"
    return Check(name=name, status=status, detail=detail, samples=samples)


def _sample(
    case: _Case,
    scored: ScoredAnswers | None,
    marks: Marks,
    engine: EngineUnderTest,
) -> Sample:
    request, tokens = case.request, engine.vocabulary.tokens
    fields: dict[str, Any] = {}
    problem = case.problem and f"{case.problem.summary} {case.problem.evidence}"
    if scored and case.index is not None:
        continuation, score = (
            scored.continuations[case.index],
            scored.scores[case.index],
        )
        fields = {
            "pieces": token_texts(tokens, continuation.output_ids, bool(continuation.end_ids)),
            "regrets": [float(f"{regret:.3g}") for regret in score.regrets],
            "limits": [float(f"{limit:.3g}") for limit in scored.judge.limits[case.index]],
        }
        if (bad := marks.get(case.index)) is not None:
            preferred = (*continuation.output_ids[:bad], int(score.rivals[bad, 0]))
            # Part of a character has no text of its own.
            fields["pieces"][bad] = fields["pieces"][bad] or f"⟨id {continuation.output_ids[bad]}⟩"
            expected = token_texts(tokens, preferred)[-1] or f"⟨id {preferred[-1]}⟩"
            fields |= {"first_bad": bad, "expected": expected}
        elif case.index in marks and (log_probs := scored.judge.log_probs):
            size = log_probs.size({case.index: score}, math.inf)
            problem = problem or f"Its log-probabilities are off by {size:.1f} noise floors."
    return Sample(
        id=request.id,
        adapter=request.adapter,
        prompt=prompt_text(tokens, request),
        prompt_tokens=len(request.prompt_ids),
        problem=problem,
        **fields,
    )


def _require_effect(
    group: Group,
    checks: list[Check],
    cases: Sequence[_Case],
    scored: ScoredAnswers,
    engine: EngineUnderTest,
) -> tuple[list[Check], Finding | None]:
    """Right answers prove nothing of an adapter or a draft that left no trace in them."""
    evidence = f"All {sum(map(len, scored.continuations))} tokens fit the model without it as well."
    if group.name == suite.SPECULATIVE:
        if any(case.answer and case.answer.drafted_tokens for case in cases):
            return checks, None
        name = group.name
        found = finding("no_speculation", "The draft was never used.", "It proposed no token.")
    elif group.name == suite.BASE and engine.has_merged:
        if scored.rules_out(suspects.NOT_MERGED):
            return [*checks, Check(name=MERGED, status="passed", detail="change the answers")], None
        name = MERGED
        summary = "The merged adapter was not shown to change the answer."
        found = finding("adapter_not_shown", summary, evidence)
    elif group.name == suite.MIXED:
        # It does not block: each adapter's own check has shown it, on more tokens.
        if unseen := scored.unseen_adapters(group.adapters):
            detail = f"the answers are right, but too few tokens show {', '.join(unseen)}"
            return [checks[0].model_copy(update={"status": "skipped", "detail": detail})], None
        return checks, None
    elif group.adapters:
        if scored.rules_out(suspects.NOT_APPLIED):
            detail = f"{checks[0].detail}; changes the answers"
            return [checks[0].model_copy(update={"detail": detail})], None
        name = group.name
        summary = f"The adapter '{group.adapters[0]}' was not shown to change the answer."
        found = finding("adapter_not_shown", summary, evidence)
    else:
        return checks, None
    samples = next((check.samples for check in checks if check.name == name), ())
    not_shown = Check(name=name, status="not_shown", detail=found.evidence, samples=samples)
    return [*(check for check in checks if check.name != name), not_shown], found
