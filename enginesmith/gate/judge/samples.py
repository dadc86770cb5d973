"""Puts answers, and what a check covered, into the words that the report shows."""

from collections.abc import Collection, Mapping, Sequence

from tokenizers.decoders import DecodeStream

from enginesmith.engine.runtime import Answer, Request
from enginesmith.gate import suite
from enginesmith.gate.suite import Group
from enginesmith.model.tokens import Tokens
from enginesmith.redaction import redact

END = "⟨end⟩"
_PROMPT_EDGE = 160


def token_texts(tokens: Tokens, ids: Sequence[int], ended: bool = False) -> list[str]:
    """Return the text that each token adds. A character split over tokens goes to the last."""
    if tokens.tokenizer is None:
        texts = [f"{id_} " for id_ in ids]
    elif tokens.tokenizer.is_fast:
        stream = DecodeStream(skip_special_tokens=False)
        texts = [stream.step(tokens.tokenizer.backend_tokenizer, id_) or "" for id_ in ids]
    else:
        texts = [tokens.tokenizer.decode(id_) for id_ in ids]
    if (safe := redact("".join(texts))) != "".join(texts):
        texts = [safe, *[""] * (len(texts) - 1)]  # no piece of a secret looks like one
    return [*texts, END] if ended else texts


def prompt_text(tokens: Tokens, request: Request) -> str:
    """Return a request's prompt as text, shortened in the middle if it is long."""
    ids = request.prompt_ids
    text = request.text or (tokens.tokenizer.decode(ids) if tokens.tokenizer else str(list(ids)))
    if len(text := redact(text)) <= 2 * _PROMPT_EDGE:
        return text
    return f"{text[:_PROMPT_EDGE]} … {text[-_PROMPT_EDGE:]}"


def coverage(check: str, group: Group, answers: Mapping[str, Answer]) -> str:
    """Describe what a check that passed has covered."""
    requests = [request for request in group.requests if suite.check_of(request) == check]
    outputs = [answers[request.id].output_ids for request in requests]
    if check == suite.SINGLE:
        twin = next(
            answers[other.id].output_ids
            for other in group.requests
            if other.prompt_ids == requests[0].prompt_ids and other.id in answers
        )
        shared = min(len(twin), len(outputs[0]))
        same = twin[:shared] == outputs[0][:shared]
        return "the same tokens as in a batch" if same else "parts from the batch at a near-tie"
    largest = max(len(batch) for batch in group.batches if any(r in requests for r in batch))
    longest = max(len(request.prompt_ids) for request in requests)
    prompts = f"{len(requests)} prompts of up to" if len(requests) > 1 else "a prompt of"
    return f"{prompts} {longest:,} tokens, {sum(map(len, outputs)):,} generated, batch of {largest}"


def end_coverage(end_ids: Sequence[int], reached: Collection[int]) -> str:
    """Describe which end ids the answers reached."""
    said = [f"stopped at {_listed(sorted(reached))}"] if reached else []
    if missed := [id_ for id_ in end_ids if id_ not in reached]:
        said.append(f"could not lead the model to {_listed(missed)}")
    return "; ".join(said)


def _listed(ids: Sequence[int]) -> str:
    return f"id{'s' * (len(ids) > 1)} {', '.join(map(str, ids))}"
