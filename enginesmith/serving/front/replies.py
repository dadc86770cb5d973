"""Writes choices as OpenAI's response objects, whole or in chunks."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from enginesmith.serving.front.backend import Generation
from enginesmith.serving.front.choices import Delta
from enginesmith.serving.front.release import Release
from enginesmith.serving.front.requests import Body, ChatBody

Json = dict[str, Any]

_LOWEST_LOG_PROB = -9999.0  # OpenAI's value for an impossible token; JSON has no infinity


class Reply:
    """The response to one request."""

    def __init__(self, release: Release, body: Body, generations: Sequence[Generation]) -> None:
        self._release, self._body, self._generations = release, body, generations
        self._is_chat = isinstance(body, ChatBody)
        self._completion_tokens = 0
        self._started: set[int] = set()
        self._offsets: Counter[int] = Counter()
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": body.model,
            "system_fingerprint": release.reference,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        """Return the response that holds every part of every choice."""
        joined = [Delta(index) for index in range(len(self._generations))]
        for delta in deltas:
            joined[delta.index].extend(delta)
        choices = [self._choice(choice) for choice in joined]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        """Return the chunk of a stream that holds one part of a choice."""
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return {**self._head, "choices": [self._choice(delta)], **usage}

    def usage_chunk(self) -> Json:
        """Return the chunk that ends a stream with its token counts."""
        return {**self._head, "choices": [], "usage": self._usage()}

    def _choice(self, delta: Delta) -> Json:
        is_first = delta.index not in self._started
        self._started.add(delta.index)
        self._completion_tokens += len(delta.ids)
        choice: Json = {"index": delta.index, "finish_reason": delta.finish_reason}
        choice["logprobs"] = None if self._body.alternatives is None else self._log_probs(delta)
        if not self._is_chat:
            choice["text"] = delta.text
        elif self._body.stream:
            choice["delta"] = {"content": delta.text} | ({"role": "assistant"} if is_first else {})
        else:
            choice["message"] = {"role": "assistant", "content": delta.text, "refusal": None}
        if self._body.return_token_ids:
            choice["token_ids"] = delta.ids
            if is_first:
                choice["prompt_token_ids"] = self._generations[delta.index].prompt_ids
        return choice

    def _log_probs(self, delta: Delta) -> Json:
        tokens = self._release.token_texts(delta.ids)
        values = [max(_LOWEST_LOG_PROB, value) for value in delta.log_probs]
        pairs, listed = list(zip(tokens, values, strict=True)), self._body.alternatives
        if self._is_chat:
            entries = [{"token": t, "logprob": value, "bytes": _bytes(t)} for t, value in pairs]
            content = [{**entry, "top_logprobs": [entry][:listed]} for entry in entries]
            return {"content": content, "refusal": None}
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += len(token)
        top = [{token: value} for token, value in pairs] if listed else None
        return {
            "tokens": tokens,
            "token_logprobs": values,
            "top_logprobs": top,
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        prompt_tokens = sum(len(each.prompt_ids) for each in self._generations[:: self._body.n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
        }


def _bytes(token: str) -> list[int] | None:
    """None for a token that is only part of a character, whose bytes its text does not keep."""
    return None if "\ufffd" in token else list(token.encode())
