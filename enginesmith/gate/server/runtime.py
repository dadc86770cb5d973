"""The `openai` runtime of a server that someone else started."""

import ipaddress
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from enginesmith.engine.openai_client import OpenAIClient, Refusal
from enginesmith.engine.runtime import Answer, Batch, Bundle, Recording, Request, Runtime
from enginesmith.errors import InputError, StageError
from enginesmith.gate.prompts import PromptWriter, differs_by_date
from enginesmith.gate.server import llama_cpp
from enginesmith.gate.server.dialect import Fields, Route, find_context, negotiate
from enginesmith.gate.server.listing import LLAMA_CPP, SGLANG, TRTLLM, VLLM, read_listing
from enginesmith.gate.server.replies import has_thoughts, ids_in, read_reply
from enginesmith.hashing import digest_file, key_of
from enginesmith.model.tokens import Tokens

_SPARE_TOKENS = 8  # SGLang keeps a few of its context for itself


def check_url(url: str) -> str:
    """Return a server's base URL without a final slash, or refuse it."""
    try:
        parts = urlsplit(url.strip())
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if is_http and (parts.username or parts.password or parts.query or parts.fragment):
        raise InputError(
            "--url holds a password or a query, which would be written into the report. Remove "
            "it, and put the key in ENGINESMITH_API_KEY."
        )
    if not is_http or not parts.path.rstrip("/").endswith("/v1"):
        raise InputError(
            "--url must start with http:// or https:// and end in /v1, such as "
            "http://localhost:8000/v1."
        )
    return parts.geturl().rstrip("/")


class ServerRuntime(Runtime):
    """Asks as a client would: chats as messages and text as text. Creating it lists the models."""

    name = "openai"
    takes_text = True
    always_stops = True  # llama.cpp's ignore_eos forbids the token, and trtllm-serve's may be lost

    def __init__(
        self, url: str, original: str, *, model: str | None = None, api_key: str | None = None
    ) -> None:
        """`original` is the model as the user named it, and `model` the server's name for it."""
        self._client = OpenAIClient(url, "", (), api_key=api_key, use_proxy=not _is_local(url))
        self.listing = read_listing(self._client, url, original, model)
        is_llama_cpp = self.listing.software == LLAMA_CPP
        self._llama = (
            llama_cpp.LlamaCpp(self._client, url, self.listing.model) if is_llama_cpp else None
        )
        self.notes: list[str] = []
        self._routes: dict[str, Route] = {}
        self._deadline = 0.0
        self._saw_extra_bos = False

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def prepare(
        self,
        tokens: Tokens,
        vocab_size: int,
        adapters: Mapping[str, Path],
        wanted_context: int,
        timeout_seconds: float,
    ) -> int:
        """Find out how to ask the server. Return how many tokens a request may have in all."""
        self._tokens, self._adapters = tokens, adapters
        self._deadline = time.monotonic() + timeout_seconds
        writer = PromptWriter(tokens, vocab_size, wanted_context)
        plain = writer.plain("One, two,") if tokens.tokenizer else writer.seeded(4)
        self._harmless_id = plain.ids[-1]
        probe = Request(id="probe", prompt_ids=plain.ids, max_new_tokens=1, end_ids=tokens.end_ids)
        routes = {"ids": probe}
        if tokens.tokenizer:
            routes["text"] = probe.model_copy(update={"text": plain.text})
            if (chat := writer.chat("Hello")) and chat.messages:
                routes["chat"] = probe.model_copy(update={"messages": chat.messages})
        refusals = {}
        for route, request in routes.items():
            try:
                self._routes[route] = negotiate(self._probe, request, self.listing.software)
            except Refusal as refusal:
                refusals[route] = f"{refusal!s:.200}"
        if not self._routes.keys() - {"chat"}:
            raise StageError(
                f"The server refuses every request for a completion: {refusals['ids']}"
            )
        self.notes += [
            f"Not checked: how the server reads {route}, since it refuses that ({why})."
            for route, why in refusals.items()
            if route != "ids"
        ]
        return self._context(writer, wanted_context)

    def run(
        self, bundle: Bundle, batches: Sequence[Batch], workdir: Path, timeout_seconds: float
    ) -> Recording:
        started, answers, failure = time.monotonic(), [], None
        self._deadline = started + timeout_seconds
        try:
            with ThreadPoolExecutor(max(map(len, batches))) as threads:
                for batch in batches:
                    together = list(threads.map(self._try, batch))
                    # A busy server may turn down in company what it answers alone.
                    for request, answer in zip(batch, together, strict=True):
                        answers.append(answer or self._answer(request))
        except StageError as error:
            failure = str(error)
        if in_text := sum(answer.text is not None for answer in answers):
            self.notes.append(
                f"{in_text} of {len(answers)} answers came as text. Their tokens were worked out "
                "from it, and judged as far as the text left no doubt."
            )
        if self._saw_extra_bos:
            self.notes.append(
                "The server starts chats with one more token, such as BOS, than the model's "
                "template writes. Those prompts were asked again as token ids."
            )
        details = {"server": self.listing.software, "model": self.listing.model}
        return Recording(
            runtime=self.name,
            answers=tuple(answers),
            failure=failure,
            seconds=time.monotonic() - started,
            details=details | {"fields": {name: r.fields for name, r in self._routes.items()}},
        )

    def _context(self, writer: PromptWriter, wanted: int) -> int:
        stated = self.listing.context or (self._llama and self._llama.context())
        if stated and self.listing.software in (LLAMA_CPP, SGLANG, VLLM):
            return stated - _SPARE_TOKENS

        def filling(length: int) -> Request:
            prompt = writer.long(length - 1)
            request = Request(id="probe", prompt_ids=prompt.ids, text=prompt.text, max_new_tokens=1)
            return self._sendable(request)

        # An engine's longest prompt can be far below its context, and no server lists that.
        fields = self._routes.get("text", self._routes.get("ids"))
        assert fields is not None
        most = min(wanted, stated or wanted)
        context = find_context(self._probe, filling, fields.fields, most)
        if context < most:
            self.notes.append(
                f"Not checked: requests of over {context:,} tokens, since the server refused a "
                "longer one."
            )
        return context

    def _try(self, request: Request) -> Answer | None:
        try:
            answer = self._answer(request)
        except StageError:
            return None
        return None if answer.finish_reason == "error" else answer

    def _answer(self, request: Request) -> Answer:
        try:
            answer = self._ask(self._sendable(request))
            has_extra_bos = self._adds_bos_to_chat(request, answer)
            self._saw_extra_bos |= has_extra_bos
            if has_extra_bos or differs_by_date(request, answer.prompt_ids, self._tokens):
                answer = self._ask(self._sendable(_as_ids(request)))
        except Refusal as refusal:
            return Answer(id=request.id, finish_reason="error", error=str(refusal))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problem = f"Its reply is not in OpenAI's form ({type(error).__name__}: {error})."
            return Answer(id=request.id, finish_reason="error", error=problem)
        if not answer.prompt_ids and answer.prompt_tokens in (None, len(request.prompt_ids)):
            return answer.model_copy(update={"prompt_ids": request.prompt_ids})
        return answer

    def _ask(self, request: Request) -> Answer:
        route = self._routes[_route_of(request)]
        if self._llama:
            return self._ask_llama_cpp(self._llama, request, route)
        reply = self._send(request, route.fields)
        answer = read_reply(request, reply, route.stops_at_every_end)
        if answer.is_partial and has_thoughts(reply):
            told = answer.model_dump(include={"prompt_ids", "prompt_tokens"})
            return self._ask(self._sendable(_as_ids(request))).model_copy(update=told)
        return answer

    def _ask_llama_cpp(self, llama: llama_cpp.LlamaCpp, request: Request, route: Route) -> Answer:
        used = llama.prompt_ids(request)
        try:
            reply = self._send(request, route.fields)
        except Refusal as refusal:
            if not str(refusal).startswith(llama_cpp.UNPARSED):
                raise
            reply = None
        if reply and len(ids_in(reply["choices"][0]) or ()) == reply["usage"]["completion_tokens"]:
            answer = read_reply(request, reply, route.stops_at_every_end)
            # It also stops at special tokens that it knows by name, such as <|endoftext|>.
            special = self._tokens.tokenizer.added_tokens_decoder if self._tokens.tokenizer else ()
            last = (ids_in(reply["choices"][0]) or [])[len(answer.output_ids) - 1 :]
            is_partial = len(last) == 1 and last[0] in special and last[0] not in request.end_ids
            answer = answer.model_copy(update={"is_partial": is_partial})
        else:
            fields = self._routes["ids"].fields | self._forced()
            send = partial(self._send, fields=fields, adapter=request.adapter)
            answer = llama_cpp.answer_by_steps(request, send)
        agrees = answer.prompt_tokens in (None, len(used))
        return answer.model_copy(update={"prompt_ids": used if agrees else ()})

    def _probe(self, request: Request, fields: Mapping[str, Any]) -> Any:
        reply = self._send(request, {**fields, **self._forced()})
        if not (isinstance(reply, dict) and reply.get("choices")):
            raise Refusal("its reply has no choices", 200)
        return reply

    def _forced(self) -> Fields:
        """Keep llama.cpp from writing a part of a character, on which it fails."""
        return {"logit_bias": {str(self._harmless_id): 100}} if self._llama else {}

    def _send(self, request: Request, fields: Mapping[str, Any], adapter: str | None = None) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise StageError("The server's answers timed out.")
        chosen = {**fields, **self._adapter_fields(adapter or request.adapter)}
        return self._client.complete(request, self.listing.model, chosen, left)

    def _adapter_fields(self, name: str | None) -> Fields:
        """Return the fields that select an adapter, which every server does in its own way."""
        listing = self.listing
        if self._llama:
            fields = self._llama.adapter_fields(name, list(self._adapters))
            if fields is None:
                loaded = ", ".join(self._llama.adapter_files) or "none"
                raise Refusal(f"No adapter is named '{name}'. The server has: {loaded}.", 404)
            return fields
        if name is None:
            return {}
        if listing.software == SGLANG:  # older versions know only the second field
            return {"model": f"{listing.model}:{name}", "lora_path": name}
        if listing.software == TRTLLM:
            folder = self._adapters[name].absolute()
            # It caches weights by this number, so other files must not get the same one.
            files = key_of([digest_file(path).blake3 for path in sorted(folder.glob("adapter_*"))])
            number = 1 + int(files[:7], 16)
            chosen = {"lora_name": name, "lora_int_id": number, "lora_path": str(folder)}
            return {"lora_request": chosen}
        return {"model": name}

    def _sendable(self, request: Request) -> Request:
        """Return the request in the first of its forms that the server takes."""
        if request.messages and "chat" not in self._routes:
            request = _as_ids(request)
        if _route_of(request) in self._routes:
            return request
        if request.text is not None:
            return _as_ids(request)
        has_bos = self._tokens.adds_bos and request.prompt_ids[0] == self._tokens.bos_id
        text = self._tokens.tokenizer.decode(request.prompt_ids[has_bos:])
        return request.model_copy(update={"text": text})

    def _adds_bos_to_chat(self, request: Request, answer: Answer) -> bool:
        """Tell whether a chat with no BOS got the one that plain text gets, as in llama.cpp."""
        ids, bos_id = request.prompt_ids, self._tokens.bos_id
        if not (request.messages and self._tokens.adds_bos) or ids[0] == bos_id:
            return False
        if answer.prompt_ids:
            return answer.prompt_ids == (bos_id, *ids)
        return answer.prompt_tokens == len(ids) + 1


def _route_of(request: Request) -> str:
    return "chat" if request.messages else "ids" if request.text is None else "text"


def _as_ids(request: Request) -> Request:
    return request.model_copy(update={"messages": (), "text": None})


def _is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
