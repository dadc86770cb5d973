"""Reads a server's reply as an answer, in whichever way it gives its tokens."""

from collections.abc import Mapping
from typing import Any

from enginesmith.engine.openai_client import log_probs_in
from enginesmith.engine.runtime import Answer, Request

_LOWEST_LOG_PROB = -9999  # stands for "unknown" in OpenAI's protocol


def ids_in(choice: Mapping[str, Any]) -> list[int] | None:
    """Return a choice's token ids, if it has them. llama.cpp's are among its log-probabilities."""
    scored = (choice.get("logprobs") or {}).get("content") or ()
    if scored and all("id" in token for token in scored):
        return [token["id"] for token in scored]
    ids: list[int] | None = choice.get("token_ids")
    return ids


def read_reply(request: Request, reply: Mapping[str, Any], stops_at_every_end: bool) -> Answer:
    """Return the answer in a reply. If the reply has only text, it is partial and has no ids.

    `stops_at_every_end` says whether the server can be expected to know all the model's end ids.
    """
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    ids, log_probs, written = ids_in(choice), log_probs_in(choice), usage.get("completion_tokens")
    stopped = choice.get("finish_reason") != "length"
    is_capped = 0 < (written or 0) < request.max_new_tokens
    answer = Answer(
        id=request.id,
        prompt_ids=choice.get("prompt_token_ids") or _flat(reply.get("prompt_token_ids") or []),
        prompt_tokens=usage.get("prompt_tokens") or None,
        # A token that llama.cpp took from a draft is given the probability 1.
        log_probs=tuple(p if p and p > _LOWEST_LOG_PROB else None for p in log_probs),
        finish_reason="end" if stopped or is_capped else "length",
    )
    if ids is None or len(ids) + stopped < (written or 0):  # llama.cpp leaves some out
        text = (choice["message"].get("content") if request.messages else choice["text"]) or ""
        aligned = len(log_probs) + stopped >= (written or 0)
        changes = {"text": text, "is_partial": True, "log_probs": answer.log_probs * aligned}
        return answer.model_copy(update=changes)
    # Some servers count the end id among the tokens, and some leave it out.
    ends = [at for at, id_ in enumerate(ids) if id_ in request.end_ids]
    if ends and (ends[0] == len(ids) - 1 or _is_excused(request, ids[ends[0]], stops_at_every_end)):
        ids = ids[: ends[0]]
    kept = answer.log_probs[: len(ids)] if len(ids) <= len(log_probs) <= len(ids) + 1 else ()
    return answer.model_copy(update={"output_ids": tuple(ids), "log_probs": kept})


def has_thoughts(reply: Mapping[str, Any]) -> bool:
    """Tell whether the server parsed a chat's answer, so that its text is no longer the model's."""
    message = reply["choices"][0].get("message") or {}
    return any(map(message.get, ("reasoning", "reasoning_content", "tool_calls")))


def _is_excused(request: Request, end_id: int, stops_at_every_end: bool) -> bool:
    return not stops_at_every_end and end_id != request.end_ids[0]


def _flat(ids: list[Any]) -> Any:
    """trtllm-serve may give a list of prompts."""
    return ids[0] if ids and isinstance(ids[0], list) else ids
