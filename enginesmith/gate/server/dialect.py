"""Finds out, with one-token requests, which fields and which prompts a server takes.

Servers differ by version more than by name, and some refuse any field that they do not know.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from enginesmith.engine.openai_client import Refusal
from enginesmith.engine.runtime import Request
from enginesmith.errors import StageError
from enginesmith.gate.server.listing import LLAMA_CPP, OURS, SGLANG, TRTLLM, VLLM, refused_key
from enginesmith.gate.server.replies import ids_in

Fields = dict[str, Any]
Send = Callable[[Request, Mapping[str, Any]], Any]

# Whatever its defaults, a server must choose the likeliest token. vLLM and SGLang take a penalty
# from the model's generation_config.json, and llama.cpp from its command line.
_NO_PENALTIES: tuple[Fields, ...] = (
    {"top_k": 1},
    {"presence_penalty": 0, "frequency_penalty": 0},
    {"repetition_penalty": 1},
)
_LLAMA_CPP_GREEDY = {"samplers": ["top_k"], "mirostat": 0}
_WAYS_TO_IDS: tuple[Fields, ...] = ({"return_token_ids": True}, {"detokenize": False})
# These read the model's end ids from its own files, so where they stop is theirs to answer for.
_KNOW_THE_END_IDS = (VLLM, SGLANG, OURS)
_SHORTEST_CONTEXT = 64


@dataclass(frozen=True)
class Route:
    """How to ask for a chat or for a completion."""

    fields: Fields
    stops_at_every_end: bool


def negotiate(send: Send, probe: Request, software: str) -> Route:
    """Return the fields that the route of `probe` takes. Raise Refusal if it takes no request."""
    # trtllm-serve has not always taken a temperature of 0, and top_k 1 is greedy in every version.
    fields: Fields = {"temperature": 1, "top_k": 1} if software == TRTLLM else {"temperature": 0}
    try:
        send(probe, fields)
    except Refusal as refusal:
        _raise_if_busy(refusal)
        if probe.messages and refusal.status == 500:  # it has the route, and the route is broken
            raise StageError(f"The server fails on a chat: {refusal!s:.200}") from None
        raise refused_key(refusal) if refusal.status in (401, 403) else refusal from None

    def offer(more: Fields, is_useful: Callable[[Any], object] = bool) -> bool:
        try:
            taken = bool(is_useful(send(probe, fields | more)["choices"][0]))
        except Refusal as refusal:
            _raise_if_busy(refusal)
            return False
        fields.update(more if taken else {})
        return taken

    for more in _NO_PENALTIES:
        offer(more)
    if software == LLAMA_CPP:
        fields |= _LLAMA_CPP_GREEDY | ({"top_logprobs": 1} if probe.messages else {})
    else:
        any(offer(more, lambda choice: ids_in(choice) is not None) for more in _WAYS_TO_IDS)
    stops = software in _KNOW_THE_END_IDS
    if not stops and software != LLAMA_CPP:
        # A stop id that is cut from the answer makes trtllm-serve fail on its log-probability.
        offer({"stop_token_ids": list(probe.end_ids), "include_stop_str_in_output": True})
    if not offer({"logprobs": True if probe.messages else 1}) and not probe.messages:
        offer({"logprobs": 0})  # the chosen token's, with no alternatives
    return Route(fields, stops)


def find_context(send: Send, probe: Callable[[int], Request], fields: Fields, most: int) -> int:
    """Return a length of prompt and answer that the server takes: `most`, or that halved."""
    while most > _SHORTEST_CONTEXT:
        try:
            send(probe(most), fields)
            break
        except Refusal as refusal:
            _raise_if_busy(refusal)
            most //= 2
    return most


def _raise_if_busy(refusal: Refusal) -> None:
    """Stop the check at a refusal that says nothing about the request."""
    if refusal.status in (429, 502, 503, 504):
        raise StageError(f"The server is too busy to be checked: {refusal}") from None
