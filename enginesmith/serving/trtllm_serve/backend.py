"""The front's backend for a release that trtllm-serve runs."""

from collections.abc import AsyncGenerator, Collection
from functools import cached_property
from typing import Any

import openai
import yaml
from packaging.version import Version

from enginesmith.model.tokens import load_tokens
from enginesmith.serving.front.backend import ApiError, Backend, FinishReason, Generation, Step
from enginesmith.serving.trtllm_serve.config import CONFIG_FILE
from enginesmith.serving.trtllm_serve.server import TrtllmServer

# Before this version the sampler ignores penalties and a request's seed without saying so, and
# completions refuse log-probabilities.
_FULL_SAMPLER = Version("1.3.0")
_REASONS: dict[str | None, FinishReason | None] = {None: None, "stop": "stop", "length": "length"}


class TrtllmServeBackend(Backend):
    """Sends token ids to /v1/completions, so that templates and text stay the front's own."""

    def __init__(self, server: TrtllmServer) -> None:
        self._server, release = server, server.release
        config = yaml.safe_load((release.serve_dir / CONFIG_FILE).read_bytes())
        self.max_input_len, self.max_seq_len = config["max_input_len"], config["max_seq_len"]
        self.vocab_size = release.engine.vocab_size
        self.gives_log_probs = Version(release.engine.version) >= _FULL_SAMPLER
        self.takes_penalties = self.takes_seed = self.gives_log_probs
        self.end_ids = load_tokens(release.tokenizer_dir).end_ids
        self._adapters = {
            name: {"lora_name": name, "lora_int_id": number, "lora_path": str(folder)}
            for number, (name, folder) in enumerate(release.adapters.items(), start=1)
        }

    @cached_property
    def _client(self) -> openai.AsyncOpenAI:
        """Made on first use, because its connections belong to the event loop that opens them."""
        return openai.AsyncOpenAI(
            base_url=self._server.url,
            api_key="none",
            max_retries=0,
            timeout=None,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        )

    async def generate(self, generation: Generation) -> AsyncGenerator[Step, None]:
        if generation.log_probs and not self.gives_log_probs:
            message = f"trtllm-serve gives log-probabilities from version {_FULL_SAMPLER} on."
            raise ApiError(message, "logprobs", code="unsupported_parameter")
        stop_ids = [*(() if generation.ignore_eos else self.end_ids), *generation.stop_token_ids]
        last = None
        try:
            chunks = await self._client.completions.create(
                model="release",  # it is required, and never read
                prompt=list(generation.prompt_ids),
                max_tokens=generation.max_tokens,
                stream=True,  # also for a whole answer: closing the stream is what aborts it
                extra_body=self._fields(generation, stop_ids),
            )
            async with chunks:
                async for chunk in chunks:
                    choice = chunk.choices[0]
                    step = _step(choice, stop_ids)
                    if not step.finish_reason:
                        yield step
                        continue
                    last = step  # held until the stream has closed, so that it is not aborted
                    if not choice.finish_reason:  # with ignore_eos, it ignores every stop id
                        break
        except openai.APIError as error:
            said = error.body.get("message") if isinstance(error.body, dict) else None
            is_refused = isinstance(error, openai.BadRequestError)
            message = f"trtllm-serve did not answer: {said or error.message}"
            raise ApiError(message, status=400 if is_refused else 503) from None
        if last is None:
            raise ApiError("trtllm-serve broke the answer off.", status=503)
        yield last

    def failure(self) -> str | None:
        return self._server.failure()

    async def close(self) -> None:
        await self._client.close()

    def _fields(self, generation: Generation, stop_ids: list[int]) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "detokenize": False,
            "ignore_eos": generation.ignore_eos,
            "stop_token_ids": stop_ids,
            # Cutting a stop id would leave its log-probability behind, and fail the request.
            "include_stop_str_in_output": True,
            "presence_penalty": generation.presence_penalty,
            "frequency_penalty": generation.frequency_penalty,
            "top_k": generation.top_k if generation.temperature else 1,
        }
        if generation.temperature:
            fields |= {"temperature": generation.temperature, "top_p": generation.top_p}
            fields |= {"seed": generation.seed} if self.takes_seed else {}
        if generation.log_probs:
            fields["logprobs"] = 1
        if generation.adapter:
            fields["lora_request"] = self._adapters[generation.adapter]
        return fields


def _step(choice: Any, stop_ids: Collection[int]) -> Step:
    """Read one event, up to the id that ends the answer."""
    if choice.finish_reason not in _REASONS:
        raise ApiError(f"trtllm-serve gave the answer up: {choice.finish_reason}.", status=503)
    ids, reason = choice.token_ids, _REASONS[choice.finish_reason]
    if ends := [at for at, id_ in enumerate(ids) if id_ in stop_ids]:
        ids, reason = ids[: ends[0]], "stop"
    log_probs = choice.logprobs.token_logprobs[: len(ids)] if choice.logprobs else ()
    return Step(ids, log_probs, reason)
