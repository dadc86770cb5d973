"""The release as clients see it: its models' names, its chat template and its tokenizer."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from enginesmith.engine.runtime import Bundle
from enginesmith.errors import did_you_mean
from enginesmith.model.tokens import load_tokens
from enginesmith.registry.manifest import MANIFEST_FILE, read_fetched
from enginesmith.registry.references import short
from enginesmith.serving.front.backend import ApiError, Backend, Generation
from enginesmith.serving.front.requests import Body, ChatBody, CompletionBody
from enginesmith.serving.models.text import TextStream, encode


class Release:
    """Turns requests into generations for `backend`, and token ids back into text."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.backend = backend
        name, release_id, self.created = "release", "unpublished", int(time.time())
        if (bundle.root / MANIFEST_FILE).exists():
            manifest = read_fetched(bundle.root)
            name, release_id = manifest.name, manifest.id
            self.created = int(manifest.created_at.timestamp())
        self.reference = f"{name}@{release_id}"
        """What `enginesmith fetch` takes to get this very release."""
        self.adapters = list(bundle.adapters)
        self.base_model = f"{name}@{short(release_id)}" if name in self.adapters else name
        self._chat_tokenizer = load_tokens(bundle.tokenizer_dir).tokenizer
        self._tokenizer: Any = getattr(self._chat_tokenizer, "backend_tokenizer", None)
        self._special_ids: dict[str, int] = {}
        self._word_ids: list[int] = []
        self._longest_token = 0
        if self._tokenizer:
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            added = self._tokenizer.get_added_tokens_decoder().items()
            self._special_ids = {token.content: id_ for id_, token in added if token.special}
            self._word_ids = encode(self._tokenizer, "a", False)
            self._longest_token = max(map(len, self._tokenizer.get_vocab()))

    def adapter_of(self, model: str) -> str | None:
        """Return the adapter that a request's `model` selects, or None for the base model."""
        if model in self.adapters:
            return model
        if model != self.base_model:
            hint = did_you_mean(model[:100], [self.base_model, *self.adapters])
            message = f"The model {model[:100]!r} does not exist.{hint}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return None

    def generations(self, body: ChatBody | CompletionBody) -> list[Generation]:
        """Return one generation for each choice, or raise ApiError. This may take a while."""
        adapter = self.adapter_of(body.model)
        self._check_options(body)
        if isinstance(body, ChatBody):
            field, prompts = "messages", [self._encode(self._render(body.chat), "messages")]
        else:
            field, prompts = "prompt", [self._encode(prompt, "prompt") for prompt in body.prompt]
        # Special tokens never reach the text, so a stop string that is one is matched by its id.
        special_stops = [self._special_ids[stop] for stop in body.stop if stop in self._special_ids]
        # Without a seed TensorRT-LLM would draw the same answer every time.
        seed = secrets.randbits(63) if body.seed is None else body.seed
        return [
            Generation(
                prompt_ids=ids,
                max_tokens=self._fit(len(ids), body.max_tokens, field),
                adapter=adapter,
                temperature=0 if body.is_greedy else body.temperature,
                top_p=body.top_p,
                top_k=max(0, body.top_k),
                seed=(seed + (copy << 32)) % 2**64,
                presence_penalty=body.presence_penalty,
                frequency_penalty=body.frequency_penalty,
                stop_token_ids=body.stop_token_ids + special_stops,
                ignore_eos=body.ignore_eos,
                log_probs=body.alternatives is not None,
            )
            for ids in prompts
            for copy in range(body.n)
        ]

    def text_stream(self, *, continues: bool) -> TextStream:
        """Return a decoder for one answer. One that `continues` a text keeps its leading space."""
        return TextStream(self._decode_each, self._word_ids if continues else ())

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token on its own."""
        return [self.text_stream(continues=True).add([id_], last=True) for id_ in ids]

    def _decode_each(self, sequences: list[list[int]]) -> list[str]:
        return [self._tokenizer.decode(ids) if self._tokenizer else "" for ids in sequences]

    def _check_options(self, body: Body) -> None:
        for name in ("presence_penalty", "frequency_penalty"):
            if getattr(body, name) and not self.backend.takes_penalties:
                message = f"This release does not support '{name}'. Leave it out."
                raise ApiError(message, name, code="unsupported_parameter")
        if body.seed is not None and not (body.is_greedy or self.backend.takes_seed):
            message = "This release cannot repeat a sampled answer. Leave 'seed' out."
            raise ApiError(message, "seed", code="unsupported_parameter")
        if body.stop and not self._tokenizer:
            raise ApiError("This model has no tokenizer. Use 'stop_token_ids'.", "stop")
        for stop in body.stop:
            inside = next((token for token in self._special_ids if token in stop), None)
            if inside and stop not in self._special_ids:
                message = f"{stop!r} can never match: {inside!r} is a special token. Give it alone."
                raise ApiError(message, "stop")
        self._check_ids(body.stop_token_ids, "stop_token_ids")

    def _render(self, chat: list[dict[str, str]]) -> str:
        if not (self._tokenizer and self._chat_tokenizer.chat_template):
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        try:
            render = self._chat_tokenizer.apply_chat_template
            return str(render(chat, tokenize=False, add_generation_prompt=True))
        except (TemplateError, ValueError, TypeError) as error:
            raise ApiError(f"The model's chat template refused: {error}", "messages") from None

    def _encode(self, prompt: str | list[int], field: str) -> list[int]:
        if isinstance(prompt, list):
            self._check_ids(prompt, field)
            return prompt
        if not self._tokenizer:
            raise ApiError("This model has no tokenizer. Send the prompt as token ids.", field)
        if len(prompt) > self._longest_token * self.backend.max_input_len:  # spares tokenizing it
            raise self._too_long(f"{len(prompt)} characters", field)
        # As in transformers, a chat has only the special tokens that its template writes.
        return encode(self._tokenizer, prompt, field != "messages")

    def _check_ids(self, ids: list[int], field: str) -> None:
        size = self.backend.vocab_size
        if outside := [id_ for id_ in ids if not 0 <= id_ < size]:
            raise ApiError(f"'{field}' holds {outside[0]}; ids run from 0 to {size - 1}.", field)

    def _fit(self, prompt_tokens: int, max_tokens: int | None, field: str) -> int:
        """Return the answer's length: as asked, or else all the room that the prompt leaves."""
        if not prompt_tokens:
            raise ApiError("The prompt is empty.", field)
        if prompt_tokens > self.backend.max_input_len:
            raise self._too_long(f"{prompt_tokens} tokens", field)
        room = self.backend.max_seq_len - prompt_tokens
        if max_tokens and max_tokens > room:
            raise ApiError(
                f"This model's maximum context length is {self.backend.max_seq_len} tokens, but "
                f"{prompt_tokens} prompt tokens + max_tokens {max_tokens} = "
                f"{prompt_tokens + max_tokens}. Ask for at most {room}, or shorten the prompt.",
                "max_tokens",
                code="context_length_exceeded",
            )
        return max_tokens or room

    def _too_long(self, size: str, field: str) -> ApiError:
        limit = self.backend.max_input_len
        message = f"The prompt has {size}, over this model's limit of {limit} tokens. Shorten it."
        return ApiError(message, field, code="context_length_exceeded")
