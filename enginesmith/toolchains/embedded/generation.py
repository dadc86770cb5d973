"""One request, from its prompt to the reason that it stopped."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from enginesmith.toolchains.embedded.config import EngineConfig
from enginesmith.toolchains.embedded.messages import Row, Scores

FinishReason = Literal["length", "end", "stop", "error"]


@dataclass(frozen=True)
class Generation:
    prompt_ids: Sequence[int]
    max_new_tokens: int
    end_ids: Sequence[int] = ()
    task_id: int | None = None
    """A loaded adapter; None for the base model."""
    stop_sequences: Sequence[Sequence[int]] = ()
    """The one that ends the answer stays in it."""
    draft_ids: Sequence[int] = ()
    """Checked in one pass. The answer is then the accepted ones and one token more."""
    temperature: float = 0.0
    """Zero is greedy."""
    top_k: int = 0
    """Zero is no limit."""
    top_p: float = 1.0
    """Zero and one are both no limit, as in TensorRT-LLM."""
    seed: int | None = None


@dataclass(frozen=True)
class Completion:
    output_ids: tuple[int, ...]
    """Without the prompt or the end id."""
    finish_reason: FinishReason
    error: str | None = None
    end_id: int | None = None
    seconds: float = 0.0
    """From submission to the last token."""
    log_probs: tuple[float, ...] = ()
    """The log-probability of each output id under the model, whatever the sampling settings."""


def refusal(generation: Generation, engine: EngineConfig) -> str | None:
    """Why the engine cannot answer this in full."""
    limits, vocab_size = engine.limits, engine.shape.vocab_size
    prompt, new = len(generation.prompt_ids), generation.max_new_tokens
    if prompt == 0:
        return "The prompt is empty. Send at least one token."
    if new < 1:
        return f"{new} new tokens were asked for. Ask for at least one."
    if prompt > limits.max_input_len:
        return (
            f"The prompt has {prompt} tokens, over the engine's max_input_len of "
            f"{limits.max_input_len}. Shorten it, or build with a larger limit."
        )
    if prompt + new > limits.max_seq_len:
        return (
            f"{prompt} prompt tokens and {new} new ones make {prompt + new}, over the engine's "
            f"max_seq_len of {limits.max_seq_len}. Ask for at most {limits.max_seq_len - prompt}, "
            "or build with a larger limit."
        )
    if len(generation.draft_ids) > engine.max_draft_len:
        return (
            f"The draft has {len(generation.draft_ids)} tokens, over the engine's max_draft_len "
            f"of {engine.max_draft_len}. Send fewer, or build with a larger limit."
        )
    for token in (*generation.prompt_ids, *generation.draft_ids):
        if not 0 <= token < vocab_size:
            return (
                f"Token id {token} is outside the vocabulary of {vocab_size}. Check the tokenizer."
            )
    temperature, top_k, top_p = generation.temperature, generation.top_k, generation.top_p
    if not (0 <= temperature < math.inf and top_k >= 0 and 0 <= top_p <= 1):
        return (
            f"Cannot sample with temperature {temperature}, top_k {top_k} and top_p {top_p}. "
            "None may be negative, and top_p is at most 1."
        )
    return None


class Decoder:
    """Says what to feed the model next, and turns its scores into tokens."""

    def __init__(
        self,
        sequence: int,
        generation: Generation,
        adapter: int,
        engine: EngineConfig,
        on_token: Callable[[int, float], bool | None],
    ) -> None:
        self.completion: Completion | None = None
        self._sequence, self._generation, self._adapter = sequence, generation, adapter
        self._dtype, self._on_token = engine.shape.dtype, on_token
        self._tokens = [int(token) for token in generation.prompt_ids]
        self._draft = [int(t) for t in generation.draft_ids][: generation.max_new_tokens - 1]
        self._stops = [list(stop) for stop in generation.stop_sequences if len(stop)]
        sampled = generation.temperature > 0
        self._candidates = int(generation.top_k or engine.shape.vocab_size) if sampled else 1
        self._seed = secrets.randbits(64) if generation.seed is None else int(generation.seed)
        self._cached = 0
        self._log_probs: list[float] = []
        self._submitted = time.perf_counter()

    @property
    def uncached(self) -> int:
        return len(self._tokens) - self._cached

    def next_row(self, most_tokens: int) -> Row:
        """A long prompt takes several steps, and only the last needs logits."""
        start, tokens = self._cached, self._tokens[self._cached : self._cached + most_tokens]
        self._cached += len(tokens)
        scored = 0 if self.uncached else 1 + len(self._draft)
        tokens += self._draft if scored else []
        return Row(self._sequence, start, tokens, self._adapter, scored, self._candidates)

    def advance(self, shards: Sequence[Scores]) -> None:
        if not all(shard.finite for shard in shards):
            advice = " Build it as bfloat16." if self._dtype == "float16" else ""
            self.finish("error", error=f"The {self._dtype} engine gave non-finite values.{advice}")
            return
        for index in range(len(shards[0].ids)):
            ids = [id_ for shard in shards for id_ in shard.ids[index]]
            logits = [logit for shard in shards for logit in shard.logits[index]]
            token = self._choose(ids, logits)
            log_sum = np.logaddexp.reduce([shard.log_sums[index] for shard in shards])
            self._append(token, logits[ids.index(token)] - float(log_sum))
            if self.completion or not self._draft:
                return
            if self._draft[index : index + 1] != [token]:
                self.finish("length")
                return

    def finish(
        self, reason: FinishReason, *, error: str | None = None, end_id: int | None = None
    ) -> None:
        seconds = time.perf_counter() - self._submitted
        output, log_probs = tuple(self._output), tuple(self._log_probs)
        self.completion = Completion(output, reason, error, end_id, seconds, log_probs)

    @property
    def _output(self) -> list[int]:
        return self._tokens[len(self._generation.prompt_ids) :]

    def _append(self, token: int, log_prob: float) -> None:
        if token in self._generation.end_ids:
            self.finish("end", end_id=token)
            return
        self._tokens.append(token)
        self._log_probs.append(log_prob)
        output = self._output
        if self._on_token(token, log_prob) is True or any(
            output[-len(s) :] == s for s in self._stops
        ):
            self.finish("stop")
        elif len(output) == self._generation.max_new_tokens:
            self.finish("length")

    def _choose(self, ids: list[int], logits: list[float]) -> int:
        if self._candidates == 1:
            return ids[logits.index(max(logits))]
        order = np.argsort(np.negative(logits), kind="stable")[: self._candidates]
        best = np.array(logits)[order]
        with np.errstate(over="ignore"):
            mass = np.exp((best - best[0]) / self._generation.temperature).cumsum()
        last = np.searchsorted(mass, (self._generation.top_p or 1) * mass[-1])
        # Seeded by position, so that neither the batch nor a draft changes what is drawn.
        draw = np.random.default_rng([self._seed % 2**64, len(self._tokens)]).random()
        return ids[int(order[np.searchsorted(mass, draw * mass[last])])]
