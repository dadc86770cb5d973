"""Turns what a runtime recorded for one group into that group's checks and finding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from enginesmith.engine.runtime import Answer, Recording, Request
from enginesmith.gate import suite, suspects
from enginesmith.gate.causes import explain_failure, finding
from enginesmith.gate.conduct import misconduct, passage_of
from enginesmith.gate.diagnosis import Inquiry, Subject
from enginesmith.gate.reference import Reference
from enginesmith.gate.report import Check, Finding, GroupResult, Sample, Status, worst
from enginesmith.gate.scores import Passage
from enginesmith.gate.suite import Group
from enginesmith.gate.wording import coverage, end_coverage, pieces, prompt_text

MERGED, CLEAN_EXIT = "merged adapters", "clean exit"


@dataclass
class _Case:
    request: Request
    answer: Answer | None
    problem: Finding | None
    index: int | None = None
    """Of its passage, if it has tokens to score."""

    @property
    def could_not_run(self) -> bool:
        """An error may be the machine's fault; NaN is always the engine's."""
        failed = self.answer is None or self.answer.finish_reason == "error"
        return failed and not (self.problem and self.problem.cause == "non_finite")


def examine(
    group: Group,
    recording: Recording,
    reference: Reference,
    subject: Subject,
    *,
    takes_text: bool = False,
    diagnose: bool = True,
) -> GroupResult:
    """Without `diagnose`, no suspects are tried: the cause is known from another group."""
    answers = {answer.id: answer for answer in recording.answers}
    died = explain_failure(recording.failure or "it left a request unanswered", recording.log)
    cases: list[_Case] = []
    passages: list[Passage] = []
    for request in group.requests:
        if (answer := answers.get(request.id)) is None:
            cases.append(_Case(request, None, died))
            continue
        case = _Case(request, answer, misconduct(request, answer, subject.vocabulary, takes_text))
        if passage := passage_of(request, answer, subject.vocabulary):
            case.index = len(passages)
            passages.append(passage)
        cases.append(case)

    inquiry = Inquiry(passages, reference, subject) if passages else None
    problems = sorted((case for case in cases if case.problem), key=lambda c: c.could_not_run)
    found = problems[0].problem if problems else None
    tokens_wrong = inquiry is not None and not inquiry.within_limits
    if inquiry and diagnose and not (problems and not problems[0].could_not_run):
        explained = inquiry.explain() if tokens_wrong else inquiry.hidden_fault()
        found, tokens_wrong = explained or found, explained is not None

    by_check = defaultdict(list)
    for case in cases:
        by_check[suite.check_of(case.request)].append(case)
    marks = _first_bad_tokens(inquiry) if inquiry and tokens_wrong else {}
    checks = [
        _check(name, members, cases, group, inquiry, marks, subject)
        for name, members in by_check.items()
    ]
    if inquiry and worst(check.status for check in checks) == "passed":
        checks, found = _require_effect(group, checks, cases, inquiry, subject)
    checks += [
        Check(name=name, status="skipped", detail=why) for name, why in group.skipped.items()
    ]
    drafted = sum(case.answer.drafted_tokens for case in cases if case.answer)
    accepted = sum(case.answer.accepted_tokens for case in cases if case.answer)
    return GroupResult(
        name=group.name,
        checks=tuple(checks),
        measurement=inquiry.judge.measure(inquiry.scores) if inquiry else None,
        finding=found,
        acceptance_rate=accepted / drafted if drafted else None,
    )


def with_failed_exit(result: GroupResult, recording: Recording) -> GroupResult:
    """For a runtime that answered every request, and then crashed or hung."""
    found = explain_failure(str(recording.failure), recording.log)
    check = Check(name=CLEAN_EXIT, status="could_not_run", detail=found.evidence)
    changes = {"checks": (*result.checks, check), "finding": result.finding or found}
    return result.model_copy(update=changes)


def not_judged(group: Group, found: Finding) -> GroupResult:
    names = dict.fromkeys(map(suite.check_of, group.requests))
    checks = [Check(name=name, status="could_not_run", detail=found.summary) for name in names]
    return GroupResult(name=group.name, checks=tuple(checks), finding=found)


def _first_bad_tokens(inquiry: Inquiry) -> dict[int, int]:
    """By passage. Where only the sum is too high, each answer's worst token stands for it."""
    scores = dict(enumerate(inquiry.scores))
    over = {i: bad[0] for i, score in scores.items() if (bad := inquiry.judge.bad_tokens(i, score))}
    return over or {i: inquiry.worst_token(i) for i, score in scores.items() if score.regrets.any()}


def _check(
    name: str,
    members: Sequence[_Case],
    cases: Sequence[_Case],
    group: Group,
    inquiry: Inquiry | None,
    marks: dict[int, int],
    subject: Subject,
) -> Check:
    samples = tuple(_sample(case, inquiry, marks, subject) for case in members)
    wrong = [c for c in members if c.index in marks or (c.problem and not c.could_not_run)]
    failed = wrong or [case for case in members if case.could_not_run]
    if not failed and name == suite.END_IDS and inquiry:
        reached = {score.end_id for score in inquiry.scores if score.end_id is not None}
        detail = end_coverage(members[0].request.end_ids, reached)
        seen: Status = "passed" if reached else "skipped"
        return Check(name=name, status=seen, detail=detail, samples=samples)
    if not failed:
        answers = {case.request.id: case.answer for case in cases if case.answer}
        return Check(
            name=name, status="passed", detail=coverage(name, group, answers), samples=samples
        )
    status: Status = "wrong" if wrong else "could_not_run"
    detail = f"{len(failed)} of {len(members)} {'wrong' if wrong else 'not answered'}"
    return Check(name=name, status=status, detail=detail, samples=samples)


def _sample(
    case: _Case, inquiry: Inquiry | None, marks: dict[int, int], subject: Subject
) -> Sample:
    request, tokens = case.request, subject.vocabulary.tokens
    scored: dict[str, Any] = {}
    if inquiry and case.index is not None:
        passage, score = inquiry.passages[case.index], inquiry.scores[case.index]
        scored = {
            "pieces": pieces(tokens, passage.output_ids, bool(passage.end_ids)),
            "regrets": [float(f"{regret:.3g}") for regret in score.regrets],
            "limits": [float(f"{limit:.3g}") for limit in inquiry.judge.limits[case.index]],
        }
        if (bad := marks.get(case.index)) is not None:
            preferred = (*passage.output_ids[:bad], int(score.rivals[bad, 0]))
            # Part of a character has no text of its own.
            scored["pieces"][bad] = scored["pieces"][bad] or f"⟨id {passage.output_ids[bad]}⟩"
            expected = pieces(tokens, preferred)[-1] or f"⟨id {preferred[-1]}⟩"
            scored |= {"first_bad": bad, "expected": expected}
    return Sample(
        id=request.id,
        adapter=request.adapter,
        prompt=prompt_text(tokens, request),
        prompt_tokens=len(request.prompt_ids),
        problem=case.problem and f"{case.problem.summary} {case.problem.evidence}",
        **scored,
    )


def _require_effect(
    group: Group, checks: list[Check], cases: Sequence[_Case], inquiry: Inquiry, subject: Subject
) -> tuple[list[Check], Finding | None]:
    """Right answers prove nothing of an adapter or a draft that left no trace in them."""
    evidence = f"All {sum(map(len, inquiry.passages))} tokens fit the model without it as well."
    if group.name == suite.SPECULATIVE:
        if any(case.answer and case.answer.drafted_tokens for case in cases):
            return checks, None
        name = group.name
        found = finding("no_speculation", "The draft was never used.", "It proposed no token.")
    elif group.name == suite.BASE and subject.has_merged:
        if inquiry.rules_out(suspects.NOT_MERGED):
            return [*checks, Check(name=MERGED, status="passed", detail="change the answers")], None
        name = MERGED
        summary = "The merged adapter was not shown to change the answer."
        found = finding("adapter_not_shown", summary, evidence)
    elif group.name == suite.MIXED:
        # It does not block: each adapter's own check has shown it, on more tokens.
        if unseen := [name for name in group.adapters if not inquiry.shows(name)]:
            detail = f"the answers are right, but too few tokens show {', '.join(unseen)}"
            return [checks[0].model_copy(update={"status": "skipped", "detail": detail})], None
        return checks, None
    elif group.adapters:
        if inquiry.rules_out(suspects.NOT_APPLIED):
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
