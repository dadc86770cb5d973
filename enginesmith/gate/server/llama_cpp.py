"""What llama.cpp's server does differently: its prompt's ids, its adapters, and invalid UTF-8."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from enginesmith.engine.openai_client import OpenAIClient, Refusal
from enginesmith.engine.runtime import Answer, Request
from enginesmith.gate.server.listing import QUESTION_SECONDS

UNPARSED = "Failed to parse"
"""How its status 500 begins when the model wrote bytes that are not UTF-8."""


class LlamaCpp:
    """The routes that llama.cpp has beside /v1. A gateway may hide them, so each is optional."""

    def __init__(self, client: OpenAIClient, url: str, model: str) -> None:
        self._client, self._root, self._model = client, url.removesuffix("/v1"), model
        loaded = self._call("/lora-adapters")
        self._loaded: list[dict[str, Any]] = loaded if isinstance(loaded, list) else []

    def context(self) -> int | None:
        """Return the context of one request, which older builds do not list with the model."""
        settings = (self._call("/props") or {}).get("default_generation_settings") or {}
        context: int | None = settings.get("n_ctx")
        return context

    @property
    def adapter_files(self) -> list[str]:
        """The names of the loaded adapters' files, without their folders and suffixes."""
        return [PureWindowsPath(each["path"]).stem for each in self._loaded]

    def adapter_fields(self, name: str | None, every_name: Sequence[str]) -> dict[str, Any] | None:
        """Return the fields that select an adapter, by its file's name or else by its place."""
        files, chosen = self.adapter_files, None
        if name in files:
            chosen = files.index(name)
        elif name and len(files) == len(every_name) and not set(files) & set(every_name):
            chosen = every_name.index(name)
        elif name:
            return None
        # A request that does not list a loaded adapter gets it too. The scale that the server
        # was started with is the one on trial, unless it was loaded without being applied.
        scales = [
            {"id": each["id"], "scale": (each["scale"] or 1) if at == chosen else 0}
            for at, each in enumerate(self._loaded)
        ]
        return {"lora": scales} if scales else {}

    def prompt_ids(self, request: Request) -> tuple[int, ...]:
        """Return the ids that the server makes of a chat or of text, or none if it does not say."""
        text = request.text
        if request.messages:
            messages = [message.model_dump() for message in request.messages]
            text = (self._call("/apply-template", {"messages": messages}) or {}).get("prompt")
        read = text and self._call("/tokenize", {"content": text, "add_special": True})
        return tuple(read.get("tokens", ())) if read else ()

    def _call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        try:
            named = body and {"model": self._model, **body}
            return self._client.call(self._root + path, named, QUESTION_SECONDS)
        except Refusal:
            return None


def answer_by_steps(request: Request, send: Callable[[Request], Any]) -> Answer:
    """Ask for one token at a time, where llama.cpp would drop ids or fail on part of a character.

    `send` forces some harmless token. The model's own choice is then its first alternative.
    """
    ids: list[int] = []
    log_probs: list[float] = []
    while len(ids) < request.max_new_tokens:
        step = Request(id=request.id, prompt_ids=(*request.prompt_ids, *ids), max_new_tokens=1)
        best = send(step)["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]
        if best["id"] in request.end_ids:
            break
        ids.append(best["id"])
        log_probs.append(best["logprob"])
    return Answer(
        id=request.id,
        output_ids=tuple(ids),
        log_probs=tuple(log_probs),
        finish_reason="end" if len(ids) < request.max_new_tokens else "length",
    )
