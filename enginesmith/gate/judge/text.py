"""Works out the token ids behind answers that came only as text.

A model does not always write a word in the pieces that its tokenizer would, and text hides special
tokens and broken characters. So among the tokens that fit the text, the reference's favourite is
taken: for a healthy runtime that is the one it chose. Where two fit about equally, the rest of the
answer is not judged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from enginesmith.engine.runtime import Answer, Recording, Request
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Continuation, Score
from enginesmith.model.tokens import Tokens

_NEAR_TIE = 0.3
_UNLIKELY = 1.0  # this far below the best logit, it matters little which of two tokens it was
_MOST_ROUNDS = 16
_BROKEN = "\ufffd"


def with_recovered_ids(
    recording: Recording, requests: Sequence[Request], reference: ReferenceModel, tokens: Tokens
) -> Recording:
    """Return the recording with ids for those of these requests that were answered in text."""
    asked = {request.id: request for request in requests}
    readings = [
        _Reading(asked[answer.id], answer, tokens)
        for answer in recording.answers
        if answer.id in asked and answer.is_partial and answer.text is not None and tokens.tokenizer
    ]
    for _ in range(_MOST_ROUNDS):
        if not (unfinished := [each for each in readings if not each.is_done]):
            break
        guesses = [each.guess() for each in unfinished]
        for each, guess, score in zip(unfinished, guesses, reference.score(guesses), strict=True):
            each.advance(guess, score)
    found = {each.answer.id: each.result() for each in readings}
    answers = tuple(found.get(answer.id, answer) for answer in recording.answers)
    return recording.model_copy(update={"answers": answers})


@dataclass
class _Reading:
    """One answer's text, and the ids that are settled so far."""

    request: Request
    answer: Answer
    tokens: Tokens
    ids: list[int] = field(default_factory=list)
    is_done: bool = False
    is_whole: bool = False

    def __post_init__(self) -> None:
        self._text = self.answer.text or ""
        for token in self.tokens.tokenizer.added_tokens_decoder.values():
            self._text = self._text.replace(token.content, "") if token.special else self._text

    def guess(self) -> Continuation:
        """Return the settled ids, the tokenizer's for the rest of the text, and an end."""
        text, request = self._text, self.request
        places = [at for at, char in enumerate(text) if char != " "][self._leading() :]
        done = min(len(_squeezed(self._decode(self.ids)).rstrip(_BROKEN)), len(places))
        rest = text[places[done - 1] + 1 if done else 0 :]
        ids = [*self.ids, *self.tokens.tokenizer.encode(rest, add_special_tokens=False)]
        # A model with no end id needs some stand-in, to have its next choice scored.
        ends = (request.end_ids or (0,)) if len(ids) < request.max_new_tokens else ()
        output = tuple(ids[: request.max_new_tokens])
        return Continuation(request.adapter, request.prompt_ids, output, ends)

    def advance(self, guess: Continuation, score: Score) -> None:
        """Settle the guess's tokens up to the first that the reference would rather replace."""
        for at in range(len(self.ids), len(guess)):
            own = guess.output_ids[at] if at < len(guess.output_ids) else None
            leads = dict(zip(score.rivals[at].tolist(), score.leads[at].tolist(), strict=True))
            fits = {id_: lead for id_, lead in leads.items() if self._fits(id_)}
            if self._fits(own):
                fits[own] = 0
            if not fits:  # where the text has run out, the answer is judged as one that stopped
                self.is_done, self.is_whole = True, own is None
                return
            best, *others = sorted(fits, key=lambda id_: -fits[id_])
            is_likely = max(0, *leads.values()) - fits[best] < _UNLIKELY
            if is_likely and others and fits[best] - fits[others[0]] < _NEAR_TIE:
                self.is_done = True
                return
            # A server that knows only the first end id writes on through the others.
            if best is None or best in self.request.end_ids:
                self.is_done = self.is_whole = True
                return
            self.ids.append(best)
            if best != own:
                break
        self.is_done = self.is_whole = len(self.ids) == self.request.max_new_tokens

    def result(self) -> Answer:
        """Return the answer with the settled ids in place of its text."""
        log_probs = self.answer.log_probs[: len(self.ids)]
        changes = {"output_ids": tuple(self.ids), "log_probs": log_probs, "text": None}
        return self.answer.model_copy(update=changes | {"is_partial": not self.is_whole})

    def _fits(self, id_: int | None) -> bool:
        """Tell whether the text allows this token next. None stands for the end."""
        text = _squeezed(self._text)
        if id_ is None:
            return self.answer.finish_reason == "end" and text == _squeezed(self._decode(self.ids))
        if id_ in self.request.end_ids[:1]:
            return False
        written = _squeezed(self._decode([*self.ids, id_]))
        whole = written.rstrip(_BROKEN)
        # Bytes that are not yet a character stand for one that is not ASCII, or are left out.
        is_open = whole != written and text[len(whole) : len(whole) + 1].isascii()
        return text.startswith(whole) and (not is_open or text == whole)

    def _leading(self) -> int:
        squeezed = self._text.replace(" ", "")
        return len(squeezed) - len(squeezed.lstrip())

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokens.tokenizer.decode(ids, skip_special_tokens=True))


def _squeezed(text: str) -> str:
    """Servers trim an answer, and some tidy the spaces before punctuation."""
    return text.replace(" ", "").strip()
