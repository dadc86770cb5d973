"""The front's backend for a release that Triton serves."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from functools import cached_property
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import aio as triton
from tritonclient.utils import np_to_triton_dtype

from enginesmith.serving.configs import BLS
from enginesmith.serving.front.backend import ApiError, Backend, FinishReason, Generation, Step
from enginesmith.serving.models.protocol import NO_END_ID
from enginesmith.serving.server import Server

_INVALID = "Invalid request: "
_OUTPUTS = ("output_token_ids", "output_log_probs", "finish_reason")


class TritonBackend(Backend):
    """Asks the BLS model over gRPC, the only route on which Triton passes a cancellation on.

    Limits and end ids are read from the running repository, so they are those that were validated.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        parameters = server.model_config("preprocessing")["parameters"]
        self.max_input_len, self.max_seq_len, self.vocab_size, self._end_ids = (
            json.loads(parameters[key]["string_value"])
            for key in ("max_input_len", "max_seq_len", "vocab_size", "end_ids")
        )
        self.takes_penalties = server.release.engine.toolchain != "torch"
        policy = server.model_config(BLS).get("model_transaction_policy", {})
        self._streams = bool(policy.get("decoupled"))

    @cached_property
    def _client(self) -> Any:
        """Made on first use, because a channel belongs to the event loop that opens it."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        return triton.InferenceServerClient(self._server.grpc_address, channel_args=options)

    async def generate(self, generation: Generation) -> AsyncGenerator[Step, None]:
        async def requests() -> AsyncIterator[dict[str, Any]]:
            outputs = [triton.InferRequestedOutput(name) for name in _OUTPUTS]
            yield {"model_name": BLS, "inputs": self._inputs(generation), "outputs": outputs}

        responses, done, last = self._client.stream_infer(requests()), 0, None
        try:
            async for result, error in responses:
                if error:
                    message = error.message()
                    status = 400 if message.startswith(_INVALID) else 500
                    raise ApiError(message.removeprefix(_INVALID), status=status)
                step = _step(result, done, generation.log_probs)
                done += len(step.ids)
                if step.finish_reason:
                    last = step  # held until the stream has closed, so that it is not cancelled
                else:
                    yield step
        except grpc.RpcError as error:
            raise ApiError(f"Triton did not answer: {error.details()}", status=503) from None
        finally:
            responses.cancel()
        if last is None:
            raise ApiError("Triton broke the answer off.", status=503)
        yield last

    def failure(self) -> str | None:
        return self._server.failure()

    async def close(self) -> None:
        await self._client.close()

    def _inputs(self, generation: Generation) -> list[Any]:
        # Streamed even for a whole answer: the model sees a cancellation only between responses.
        values: dict[str, tuple[Any, type]] = {
            "prompt_token_ids": (generation.prompt_ids, np.int32),
            "max_tokens": (generation.max_tokens, np.int32),
            "stream": (self._streams, bool),
            "return_token_ids": (True, bool),
            "return_log_probs": (generation.log_probs, bool),
        }
        if generation.adapter:
            values["adapter"] = (generation.adapter.encode(), object)
        if generation.stop_token_ids:
            own = [] if generation.ignore_eos else self._end_ids
            values["end_ids"] = ([*own, *generation.stop_token_ids], np.int32)
        elif generation.ignore_eos:
            values["end_id"] = (NO_END_ID, np.int32)
        if generation.temperature:  # without top_k and top_p the engine is greedy
            values["temperature"] = (generation.temperature, np.float32)
            values["top_p"] = (generation.top_p, np.float32)
            values["top_k"] = (generation.top_k, np.int32)
            values["seed"] = (generation.seed, np.uint64)
        for name in ("presence_penalty", "frequency_penalty"):
            if penalty := getattr(generation, name):
                values[name] = (penalty, np.float32)
        return [_tensor(name, np.array(*typed).reshape(1, -1)) for name, typed in values.items()]


def _tensor(name: str, array: Any) -> Any:
    tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array)


def _step(result: Any, done: int, with_log_probs: bool) -> Step:
    """Read the response that follows `done` tokens."""

    def elements(name: str) -> list[Any]:
        return [] if (array := result.as_numpy(name)) is None else list(array.ravel().tolist())

    ids, log_probs, reasons = map(elements, _OUTPUTS)
    reason: FinishReason = "length" if reasons == [b"length"] else "stop"
    # A response may hold the log-probabilities of the whole answer so far, or of its own tokens.
    start = done if len(log_probs) >= done + len(ids) else 0
    if with_log_probs and len(log_probs) < len(ids):
        raise ApiError("This release's engine gives no log-probabilities.", "logprobs")
    log_probs = log_probs[start : start + len(ids)] if with_log_probs else []
    return Step(ids, log_probs, reason if reasons else None)
