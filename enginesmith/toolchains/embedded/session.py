"""A running engine. Importing this loads no torch, and it works with NumPy 1 and 2."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from enginesmith.toolchains.embedded import adapters
from enginesmith.toolchains.embedded.config import read_config
from enginesmith.toolchains.embedded.generation import Completion, Decoder, Generation, refusal
from enginesmith.toolchains.embedded.messages import NO_ADAPTER, DropAdapter, LoadAdapter, Step
from enginesmith.toolchains.embedded.ranks import RankGroup

__all__ = ["Completion", "EngineSession", "Generation"]

# Prompts are fed in pieces, which bounds the memory that attention scores take.
_PROMPT_TOKENS_PER_STEP = 512


class EngineSession:
    """Starts one process per rank on entry and ends them on exit. Use it from one thread at a time.

    `folder` is an engine or, with `compiled=False`, also a checkpoint. `python` is the ranks'
    interpreter. `timeout_seconds` bounds the whole session. When a rank fails, dies or times out,
    all are ended and every later call raises StageError.
    """

    def __init__(
        self,
        folder: Path,
        log: Path,
        *,
        compiled: bool = True,
        python: str | Path | None = None,
        timeout_seconds: float | None = None,
    ) -> None:
        self.config = read_config(folder)
        self.details: dict[str, str] = {}
        """The torch build and the device that the ranks use."""
        self._start = partial(
            RankGroup,
            folder.absolute(),
            log,
            self.config.shape.world_size,
            compiled=compiled,
            python=python,
            timeout_seconds=timeout_seconds,
        )
        self._adapters: dict[int, int] = {}
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        self._ranks = self._start()
        try:
            self.details = self._ranks.replies()[0].details
        except BaseException:
            self._ranks.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._ranks.close()

    def load_adapter(self, task_id: int, weights: NDArray[Any], config: NDArray[Any]) -> None:
        """Load or replace packed arrays. Raises InputError if they do not fit the engine."""
        shape, number = self.config.shape, next(self._numbers)
        weights, config = adapters.checked_arrays(weights, config, self.config)
        orders = []
        for rank in range(shape.world_size):
            pieces = adapters.split_for_rank(weights, config, shape, rank)
            raw = [(p.layer, p.module, len(p.a), p.a.tobytes(), p.b.tobytes()) for p in pieces]
            orders.append(LoadAdapter(number, raw))
        self.drop_adapter(task_id)
        self._ranks.ask(orders)
        self._adapters[task_id] = number

    def drop_adapter(self, task_id: int) -> None:
        if task_id in self._adapters:
            order = DropAdapter(self._adapters.pop(task_id))
            self._ranks.ask([order] * self.config.shape.world_size)

    def generate(
        self,
        generations: Sequence[Generation],
        on_token: Callable[[int, int], bool | None] | None = None,
        on_log_prob: Callable[[int, float], None] | None = None,
    ) -> list[Completion]:
        """Answer in order. Those beyond `max_batch_size` join the batch as others finish.

        `on_token(index, token_id)` sees each token of an answer, and returns True to stop it.
        Just before, `on_log_prob(index, log_prob)` sees that token's log-probability.
        """

        def report(index: int, token: int, log_prob: float) -> bool | None:
            if on_log_prob:
                on_log_prob(index, log_prob)
            return on_token(index, token) if on_token else None

        decoders = [self._decoder(g, partial(report, i)) for i, g in enumerate(generations)]
        waiting = deque(decoder for decoder in decoders if not decoder.completion)
        running: list[Decoder] = []
        while running or waiting:
            while waiting and len(running) < self.config.limits.max_batch_size:
                running.append(waiting.popleft())
            self._step(running)
            running = [decoder for decoder in running if not decoder.completion]
        return [decoder.completion for decoder in decoders if decoder.completion]

    def _decoder(
        self, generation: Generation, on_token: Callable[[int, float], bool | None]
    ) -> Decoder:
        task_id, error = generation.task_id, refusal(generation, self.config)
        if task_id is not None and task_id not in self._adapters:
            error = f"LoRA task {task_id} not found in cache. Send its weights with the request."
        adapter = NO_ADAPTER if task_id is None else self._adapters.get(task_id, NO_ADAPTER)
        decoder = Decoder(next(self._numbers), generation, adapter, self.config, on_token)
        if error:
            decoder.finish("error", error=error)
        return decoder

    def _step(self, running: list[Decoder]) -> None:
        shape = self.config.shape
        budget = min(self.config.limits.max_num_tokens, _PROMPT_TOKENS_PER_STEP)
        rows = {}
        for served, decoder in enumerate(sorted(running, key=lambda d: d.uncached)):
            rows[decoder] = decoder.next_row(max(1, budget // (len(running) - served)))
            budget -= len(rows[decoder].tokens)
        replies = self._ranks.ask([Step(list(rows.values()))] * shape.world_size)
        for decoder, *shards in zip(rows, *replies[-shape.tp_size :], strict=True):
            decoder.advance(shards)
