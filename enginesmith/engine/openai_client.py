"""Asks a server that speaks OpenAI's protocol, through OpenAI's own client."""

import time
from collections.abc import Collection
from typing import Any

import openai

from enginesmith.engine.runtime import Answer, Request
from enginesmith.errors import StageError


class OpenAIClient:
    """A connection to the server at `url`, which ends in /v1. Several threads may share it.

    `model` is the server's name for the base model, and `end_ids` are that model's own.
    """

    def __init__(
        self,
        url: str,
        model: str,
        end_ids: Collection[int],
        *,
        api_key: str | None = None,
        use_proxy: bool = True,
    ) -> None:
        self._model, self._end_ids = model, set(end_ids)
        self._client = openai.OpenAI(
            base_url=url,
            api_key=api_key or "none",  # else the client would send OPENAI_API_KEY to this server
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=use_proxy),
        )

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def ask(self, request: Request, timeout_seconds: float, *, log_probs: bool = True) -> Answer:
        """Return the greedy answer, or the refusal. Raise StageError if neither arrives."""
        started = time.monotonic()
        try:
            reply = self._send(request, timeout_seconds, log_probs).to_dict(warnings=False)
        except openai.APIStatusError as error:
            message = error.body.get("message") if isinstance(error.body, dict) else None
            return Answer(id=request.id, finish_reason="error", error=message or error.message)
        except openai.APIConnectionError as error:
            raise StageError(f"The server did not answer: {error}") from None
        choice = reply["choices"][0]
        scores = choice.get("logprobs") or {}
        return Answer(
            id=request.id,
            prompt_ids=reply.get("prompt_token_ids") or choice.get("prompt_token_ids") or (),
            output_ids=choice.get("token_ids") or (),
            log_probs=scores.get("token_logprobs")
            or [token["logprob"] for token in scores.get("content") or ()],
            finish_reason="length" if choice["finish_reason"] == "length" else "end",
            text=choice["message"]["content"] if request.messages else choice["text"],
            seconds=time.monotonic() - started,
        )

    def _send(self, request: Request, timeout_seconds: float, log_probs: bool) -> Any:
        extensions: dict[str, Any] = {"return_token_ids": True}
        # The model's own end ids are left unsaid, so that the server's are what is tested.
        if set(request.end_ids) != self._end_ids:
            extensions |= {"ignore_eos": True, "stop_token_ids": list(request.end_ids)}
        fields: dict[str, Any] = {
            "model": request.adapter or self._model,
            "max_tokens": request.max_new_tokens,
            "temperature": 0,
            "extra_body": extensions,
            "timeout": timeout_seconds,
        }
        if request.messages:
            fields["messages"] = [message.model_dump() for message in request.messages]
            return self._client.chat.completions.create(logprobs=log_probs, **fields)
        prompt = list(request.prompt_ids) if request.text is None else request.text
        scored = 0 if log_probs else openai.omit
        return self._client.completions.create(prompt=prompt, logprobs=scored, **fields)
