"""Asks a server that speaks OpenAI's protocol, through OpenAI's own client."""

import json
import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import openai

from enginesmith.engine.runtime import Answer, Request
from enginesmith.errors import StageError


class Refusal(StageError):
    """The server answered with an error, or with something that is not JSON."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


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
        self._model, self._end_ids, self._api_key = model, set(end_ids), api_key
        key = api_key or "none"  # else the client would send OPENAI_API_KEY to this server
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key,
            default_headers=_own_headers(key),
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=use_proxy),
        )

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def ask(self, request: Request, timeout_seconds: float, *, log_probs: bool = True) -> Answer:
        """Return the greedy answer, or the refusal. Raise StageError if neither arrives.

        It speaks vLLM's dialect, as `enginesmith serve` does.
        """
        fields: dict[str, Any] = {"temperature": 0, "return_token_ids": True}
        # The model's own end ids are left unsaid, so that the server's are what is tested.
        if set(request.end_ids) != self._end_ids:
            fields |= {"ignore_eos": True, "stop_token_ids": list(request.end_ids)}
        if log_probs:
            fields["logprobs"] = True if request.messages else 0
        started = time.monotonic()
        try:
            reply = self.complete(request, request.adapter or self._model, fields, timeout_seconds)
        except Refusal as refusal:
            return Answer(id=request.id, finish_reason="error", error=str(refusal))
        choice = reply["choices"][0]
        return Answer(
            id=request.id,
            prompt_ids=reply.get("prompt_token_ids") or choice.get("prompt_token_ids") or (),
            output_ids=choice.get("token_ids") or (),
            log_probs=log_probs_in(choice),
            finish_reason="length" if choice["finish_reason"] == "length" else "end",
            text=choice["message"]["content"] if request.messages else choice["text"],
            seconds=time.monotonic() - started,
        )

    def complete(
        self, request: Request, model: str, fields: Mapping[str, Any], timeout_seconds: float
    ) -> Any:
        """Send a request as a chat, as text or as ids, with more fields. Return the reply."""
        body = {"model": model, "max_tokens": request.max_new_tokens, **fields}
        if request.messages:
            body["messages"] = [message.model_dump() for message in request.messages]
            return self.call("/chat/completions", body, timeout_seconds)
        body["prompt"] = list(request.prompt_ids) if request.text is None else request.text
        return self.call("/completions", body, timeout_seconds)

    def call(self, path: str, body: Mapping[str, Any] | None, timeout_seconds: float) -> Any:
        """Post JSON to a path or a whole URL, or get it if there is no body. Return the JSON."""
        options: Any = {"timeout": timeout_seconds}
        with self._translated():
            if body is None:
                return json.loads(self._client.get(path, cast_to=bytes, options=options))
            return json.loads(self._client.post(path, cast_to=bytes, body=body, options=options))

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except openai.APIStatusError as error:
            said = error.body.get("message") if isinstance(error.body, dict) else None
            message = str(said or error.message)
            if self._api_key:  # some servers repeat a key that they refuse
                message = message.replace(self._api_key, "[redacted]")
            raise Refusal(message, error.status_code) from None
        except openai.APITimeoutError:
            raise StageError("The request timed out.") from None
        except openai.APIConnectionError as error:
            raise StageError(f"The server did not answer: {error.__cause__ or error}") from None
        except ValueError:
            raise Refusal("Its reply is not JSON.", 200) from None


def _own_headers(api_key: str) -> dict[str, Any]:
    """Return headers that cancel those which the client takes from OpenAI's own variables."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = [line.partition(":")[0].strip() for line in lines if ":" in line]
    omitted = dict.fromkeys([*names, "OpenAI-Organization", "OpenAI-Project"], openai.Omit())
    return {**omitted, "Authorization": f"Bearer {api_key}"}


def log_probs_in(choice: Mapping[str, Any]) -> tuple[float | None, ...]:
    """Return each token's log-probability from a choice, in the shape of either route."""
    scores = choice.get("logprobs") or {}
    listed = [token.get("logprob") for token in scores.get("content") or ()]
    return tuple(scores.get("token_logprobs") or listed)
