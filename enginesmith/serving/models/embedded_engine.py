"""The `tensorrt_llm` model of the torch toolchain: the backend's tensors over an EngineSession."""

import os
import queue
import sys
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.errors import InputError, StageError
from enginesmith.toolchains.embedded.adapters import checked_arrays
from enginesmith.toolchains.embedded.session import Completion, EngineSession, Generation

from .lora_cache import LoraCache, Packed
from .protocol import NO_END_ID, Arrays, RequestError, int32, listed, scalar, unpack_words
from .tensors import FINAL, ModelConfig, error_response, read_tensors, release_tensors, response

_HONOURED = {
    *("input_ids", "input_lengths", "request_output_len", "end_id", "pad_id", "stop_words_list"),
    *("temperature", "runtime_top_k", "runtime_top_p", "seed", "draft_input_ids", "streaming"),
    *("lora_task_id", "lora_weights", "lora_config", "exclude_input_in_output", "stop"),
    "return_log_probs",
}
# Any other input is refused, unless it has a value that asks for nothing. Zero always does.
_NEUTRAL = {"beam_width", "num_return_sequences", "repetition_penalty", "len_penalty", "min_tokens"}
_GATHER_SECONDS = 0.005


@dataclass(eq=False)
class _Job:
    request_id: str
    sender: Any
    generation: Generation
    streaming: bool
    exclude_input: bool
    return_log_probs: bool
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False

    def send(self, ids: list[int], log_probs: list[float], flags: int = 0) -> None:
        outputs = {"output_ids": int32([[ids]]), "sequence_length": int32([[len(ids)]])}
        if self.return_log_probs:
            outputs["output_log_probs"] = np.array([[log_probs]], np.float32)
            outputs["cum_log_probs"] = np.array([[sum(self.log_probs)]], np.float32)
        self.sender.send(response(outputs), flags)

    def on_token(self, token: int) -> bool:
        if self.streaming:
            self.send([token], self.log_probs[-1:])
        return self.stopped or bool(self.sender.is_cancelled())

    def finish(self, outcome: Completion | Exception) -> None:
        if isinstance(outcome, Exception):
            self.sender.send(error_response(outcome), FINAL)
        elif outcome.error:
            self.finish(RequestError(outcome.error))
        elif self.streaming:
            self.send([], [], FINAL)
        else:
            prompt = [] if self.exclude_input else self.generation.prompt_ids
            self.send([*prompt, *outcome.output_ids], self.log_probs, FINAL)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self._config = ModelConfig(args)
        self._cache = LoraCache(self._config.value("lora_cache_adapters"))
        self._jobs: set[_Job] = set()
        self._waiting: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._resources = ExitStack()
        self._start_engine()
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def _start_engine(self) -> None:
        scratch = self._resources.enter_context(tempfile.TemporaryDirectory())
        log = Path(scratch, "ranks.log")
        # This interpreter has Triton's old NumPy; the ranks run in enginesmith's own.
        python = os.environ.get("ENGINESMITH_RANK_PYTHON")
        session = EngineSession(self._config.path("gpt_model_path"), log, python=python)
        try:
            self._session = self._resources.enter_context(session)
        except StageError:
            os.write(sys.stderr.fileno(), log.read_bytes())  # into Triton's log
            raise
        self._loaded: dict[int, Packed] = {}
        self._running = True

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender, inputs = request.get_response_sender(), read_tensors(request.inputs())
            if scalar(inputs, "stop"):
                for job in list(self._jobs):
                    job.stopped |= job.request_id == request.request_id() != ""
                sender.send(response({}), FINAL)
                continue
            try:
                job = self._admit(request.request_id(), sender, inputs)
            except Exception as error:
                sender.send(error_response(error), FINAL)
            else:
                self._jobs.add(job)
                self._waiting.put(job)

    def finalize(self) -> None:
        for job in list(self._jobs):
            job.stopped = True
        self._waiting.put(None)
        self._worker.join(timeout=2)
        self._resources.close()
        release_tensors()

    def _admit(self, request_id: str, sender: Any, inputs: Arrays) -> _Job:
        streaming = scalar(inputs, "streaming", False)
        if streaming and not self._config.decoupled:
            raise RequestError("Streaming needs a release built with `serving: {streaming: true}`.")
        generation = _generation(inputs)
        if generation.task_id is not None:
            self._cache.acquire(generation.task_id, self._sent_adapter(inputs))
        exclude = self._config.value("exclude_input_in_output")
        exclude = scalar(inputs, "exclude_input_in_output", exclude)
        log_probs = scalar(inputs, "return_log_probs", False)
        return _Job(request_id, sender, generation, streaming, exclude, log_probs)

    def _sent_adapter(self, inputs: Arrays) -> Packed | None:
        if "lora_weights" not in inputs or "lora_config" not in inputs:
            return None
        packed = inputs["lora_weights"], inputs["lora_config"]
        try:
            checked_arrays(*packed, self._session.config)
        except InputError as error:
            raise RequestError(str(error)) from None
        return packed

    def _work(self) -> None:
        while batch := self._next_batch():
            outcomes: list[Completion | Exception] = []
            try:
                outcomes += self._run(batch)
            except Exception as error:
                # Triton would go on reporting ready, so the next batch gets new ranks.
                self._resources.close()
                self._running = False
                outcomes += [error] * len(batch)
            for job, outcome in zip(batch, outcomes, strict=True):
                if job.generation.task_id is not None:
                    self._cache.release(job.generation.task_id)
                self._jobs.discard(job)
                job.finish(outcome)

    def _next_batch(self) -> list[_Job]:
        """Requests that arrive together. None are left once the model is being unloaded."""
        batch: list[_Job] = []
        try:
            while job := self._waiting.get(timeout=_GATHER_SECONDS if batch else None):
                batch.append(job)
                if len(batch) == self._config.max_batch_size:
                    return batch
        except queue.Empty:
            return batch
        return []

    def _run(self, batch: list[_Job]) -> list[Completion]:
        if not self._running:
            self._start_engine()
        cached = self._cache.contents()
        for task_id in self._loaded.keys() - cached:
            self._session.drop_adapter(task_id)
        for task_id, packed in cached.items():
            if self._loaded.get(task_id) is not packed:
                self._session.load_adapter(task_id, *packed)
        self._loaded = cached
        return self._session.generate(
            [job.generation for job in batch],
            lambda index, token: batch[index].on_token(token),
            lambda index, log_prob: batch[index].log_probs.append(log_prob),
        )


def _generation(inputs: Arrays) -> Generation:
    for name in sorted(inputs.keys() - _HONOURED):
        if inputs[name].any() and not (name in _NEUTRAL and scalar(inputs, name) == 1):
            raise RequestError(f"The torch toolchain's engine does not support {name}.")
    if len(inputs.get("input_ids", ())) != 1:
        raise RequestError("The torch toolchain's engine takes one row of input_ids a request.")
    end_id = scalar(inputs, "end_id", NO_END_ID)
    top_k, top_p = scalar(inputs, "runtime_top_k", 0), scalar(inputs, "runtime_top_p", 0.0)
    return Generation(
        prompt_ids=inputs["input_ids"][0, : scalar(inputs, "input_lengths")].tolist(),
        max_new_tokens=scalar(inputs, "request_output_len"),
        end_ids=() if end_id == NO_END_ID else (end_id,),
        task_id=scalar(inputs, "lora_task_id"),
        stop_sequences=unpack_words(inputs, "stop_words_list"),
        draft_ids=listed(inputs, "draft_input_ids"),
        # As in TensorRT-LLM, a request with neither top_k nor top_p is greedy.
        temperature=scalar(inputs, "temperature", 1.0) if top_k or top_p else 0.0,
        top_k=top_k,
        top_p=top_p,
        seed=scalar(inputs, "seed"),
    )
