"""Finds what is wrong with an answer on its face: its prompt, its length, its ids or its text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith.engine.runtime import Answer, Request
from enginesmith.gate.diagnosis.causes import explain_failure, finding
from enginesmith.gate.reference.scores import Continuation, Floats
from enginesmith.gate.report import Finding
from enginesmith.model.tokens import Tokens


@dataclass(frozen=True)
class Vocabulary:
    """The model's tokenizer and number of ids, and the draft model's tokenizer if it has one."""

    tokens: Tokens
    size: int
    draft: Tokens | None = None


def continuation_of(
    request: Request, answer: Answer, vocabulary: Vocabulary
) -> Continuation | None:
    """Return an answer's tokens for scoring. Stopping early counts as choosing an end id."""
    output = answer.output_ids[: request.max_new_tokens]
    if answer.finish_reason == "error" or not all(0 <= id_ < vocabulary.size for id_ in output):
        return None
    stopped = len(output) < request.max_new_tokens and not answer.is_partial
    end_ids = request.end_ids if stopped else ()
    return Continuation(request.adapter, request.prompt_ids, output, end_ids) or None


def log_probs_of(answer: Answer, continuation: Continuation) -> Floats:
    """Return the runtime's log-probability of each choice, with NaN where it gave none."""
    values = np.full(len(continuation), np.nan)
    if len(answer.log_probs) == len(answer.output_ids):
        count = len(continuation.output_ids)
        values[:count] = np.array(answer.log_probs[:count], dtype=np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def protocol_error(
    request: Request, answer: Answer, vocabulary: Vocabulary, takes_text: bool
) -> Finding | None:
    """Return the first way in which an answer breaks its request's terms, if it does."""
    output, asked = answer.output_ids, request.max_new_tokens
    if answer.finish_reason == "error":
        return explain_failure(answer.error or "nothing")
    if not answer.prompt_ids and answer.prompt_tokens not in (None, len(request.prompt_ids)):
        return _changed_length(request, answer.prompt_tokens or 0, vocabulary.tokens)
    if (takes_text or answer.prompt_ids) and answer.prompt_ids != request.prompt_ids:
        return _changed_prompt(request, answer.prompt_ids, vocabulary)
    if len(output) > asked:
        evidence = f"{request.id} got {len(output)} tokens for {asked}."
        if output[: len(request.prompt_ids)] == request.prompt_ids:
            return finding("prompt_echoed", "The answer starts with the prompt.", evidence)
        return finding("unexplained", "The answer is longer than was asked.", evidence)
    if foreign := [id_ for id_ in output if not 0 <= id_ < vocabulary.size]:
        evidence = f"{request.id} holds id {foreign[0]}; there are {vocabulary.size}."
        return finding("unexplained", "The answer holds an id outside the vocabulary.", evidence)
    if passed := [id_ for id_ in output if id_ in request.end_ids]:
        evidence = f"It is token {output.index(passed[0]) + 1} of {request.id}."
        return finding("wrong_eos", f"The runtime does not stop at EOS id {passed[0]}.", evidence)
    if len(output) < asked and not request.end_ids and not answer.is_partial:
        evidence = f"{request.id} has no end id, yet got {len(output)} of {asked} tokens."
        return finding("early_stop", "The runtime stops early.", evidence)
    return _changed_text(request, answer, vocabulary.tokens)


def _changed_length(request: Request, used: int, tokens: Tokens) -> Finding:
    """Name the likeliest cause of a prompt's length, where a server does not give its ids."""
    extra = used - len(request.prompt_ids)
    evidence = f"{request.id} should have {len(request.prompt_ids):,} tokens, but had {used:,}."
    if extra == 1:
        return finding("bos_doubled", "The prompt has one token too many, such as BOS.", evidence)
    if extra == -1 and request.prompt_ids[0] == tokens.bos_id:
        return finding("bos_missing", "The prompt lacks one token, such as BOS.", evidence)
    if request.messages:
        return finding("other_chat_template", "The chat was put in another template.", evidence)
    summary = "The prompt was cut, or read with another tokenizer."
    is_cut = request.text is None or used < len(request.prompt_ids) * 0.75
    return finding("prompt_truncated" if is_cut else "other_tokenizer", summary, evidence)


def _changed_prompt(request: Request, used: tuple[int, ...], vocabulary: Vocabulary) -> Finding:
    expected, bos_id = request.prompt_ids, vocabulary.tokens.bos_id
    pairs = zip(expected, used, strict=False)
    same = next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(used), len(expected)))
    start = max(0, same - 1)
    evidence = (
        f"From token {start + 1}, {request.id} should be {_ids(expected[start:])} "
        f"but was {_ids(used[start:])}."
    )
    if expected == (bos_id, *used):
        return finding("bos_missing", "The prompt's BOS token is missing.", evidence)
    if used == (bos_id, *expected):
        extra = "doubled" if expected[0] == bos_id else "added, though this model takes none"
        return finding("bos_doubled", f"The prompt's BOS token is {extra}.", evidence)
    if _is_other_template(request, used, vocabulary.tokens):
        sent = vocabulary.tokens.tokenizer.decode(used)
        wanted = request.text or vocabulary.tokens.tokenizer.decode(expected)
        evidence = f"{request.id} should read {wanted!r:.200}, but was {sent!r:.200}."
        return finding("other_chat_template", "The chat was put in another template.", evidence)
    if used and used in (expected[: len(used)], expected[-len(used) :]):
        summary = f"The prompt was cut from {len(expected)} tokens to {len(used)}."
        return finding("prompt_truncated", summary, evidence)
    whose = "another tokenizer"
    draft = vocabulary.draft.tokenizer if vocabulary.draft else None
    if draft is not None and request.text:
        readings = (draft.encode(request.text, add_special_tokens=add) for add in (True, False))
        whose = "the draft model's tokenizer" if list(used) in readings else whose
    also = ", and its BOS token is missing" if expected[0] == bos_id not in used[:1] else ""
    return finding("other_tokenizer", f"The prompt was read with {whose}{also}.", evidence)


def _is_other_template(request: Request, used: tuple[int, ...], tokens: Tokens) -> bool:
    """Tell whether a chat's question is whole, but in other surroundings. A cut is not that."""
    if not request.messages or not used or not all(0 <= i < len(tokens.tokenizer) for i in used):
        return False
    text, expected = map(tokens.tokenizer.decode, (used, request.prompt_ids))
    starts_a_turn = used[0] in tokens.tokenizer.added_tokens_decoder
    is_cut = expected.startswith(text) or (expected.endswith(text) and not starts_a_turn)
    question = request.messages[-1].content
    return question in text and (not is_cut or text == question)


def _changed_text(request: Request, answer: Answer, tokens: Tokens) -> Finding | None:
    if answer.text is None or tokens.tokenizer is None:
        return None
    expected = tokens.tokenizer.decode(
        answer.output_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    if answer.text.strip() == expected.strip():
        return None
    evidence = f"The ids of {request.id} read {expected!r:.80}, but it sent {answer.text!r:.80}."
    prompt = tokens.tokenizer.decode(request.prompt_ids, skip_special_tokens=True).strip()
    if prompt and answer.text.strip().startswith(prompt):
        return finding("prompt_echoed", "The answer's text starts with the prompt.", evidence)
    return finding("other_tokenizer", "The answer was written with another tokenizer.", evidence)


def _ids(ids: Sequence[int]) -> str:
    return f"[{', '.join(map(str, ids[:5]))}{', ...' if len(ids) > 5 else ''}]"
