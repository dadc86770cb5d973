"""A request's choices while they are generated: their text, their stop strings and their end."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from enginesmith.serving.front.backend import FinishReason, Generation, Step
from enginesmith.serving.front.metrics import Metrics
from enginesmith.serving.front.release import Release
from enginesmith.serving.front.requests import Body, CompletionBody
from enginesmith.serving.models.text import TextStream


@dataclass
class Delta:
    """Part of one choice, or all of it."""

    index: int
    text: str = ""
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, more: "Delta") -> None:
        """Append the part that follows."""
        self.text += more.text
        self.ids += more.ids
        self.log_probs += more.log_probs
        self.finish_reason = more.finish_reason


class StopStrings:
    """Cuts a text that arrives in pieces before the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found = False

    def add(self, piece: str, *, last: bool = False) -> str:
        """Return the text that can be sent. An end that may begin a stop string is held back."""
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.found, self._held = True, ""
            return text[: min(starts)]
        unsure = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops))
        cut = len(text) if last else next(unsure, len(text))
        self._held = text[cut:]
        return text[:cut]


class Choices:
    """Generates all of a request's choices at once, until they end or are cancelled."""

    def __init__(
        self, release: Release, metrics: Metrics, body: Body, generations: Sequence[Generation]
    ) -> None:
        self._release, self._metrics, self._body = release, metrics, body
        self._arrived: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._unfinished = len(generations)
        self._tasks = [asyncio.create_task(self._run(*each)) for each in enumerate(generations)]

    def __aiter__(self) -> "Choices":
        return self

    async def __anext__(self) -> Delta:
        if not self._unfinished:
            raise StopAsyncIteration
        if isinstance(delta := await self._arrived.get(), Exception):
            raise delta
        self._unfinished -= delta.finish_reason is not None
        return delta

    def cancel(self, reason: Exception) -> None:
        """Free the engine, and raise `reason` in whoever still waits for the choices."""
        for task in self._tasks:
            task.cancel()
        self._arrived.put_nowait(reason)

    async def _run(self, index: int, generation: Generation) -> None:
        model, metrics, started = self._body.model, self._metrics, time.monotonic()
        text = self._release.text_stream(continues=isinstance(self._body, CompletionBody))
        stops, outcome = StopStrings(self._body.stop), "cancelled"
        metrics.in_flight.inc()
        try:
            async with aclosing(self._release.backend.generate(generation)) as steps:
                step = await anext(steps)
                metrics.first_token_seconds.labels(model).observe(time.monotonic() - started)
                metrics.prompt_tokens.labels(model).inc(len(generation.prompt_ids))
                while True:
                    delta = _read(index, step, text, stops)
                    metrics.completion_tokens.labels(model).inc(len(delta.ids))
                    self._arrived.put_nowait(delta)
                    if delta.finish_reason:
                        outcome = delta.finish_reason
                        break
                    step = await anext(steps)
        except Exception as error:
            outcome = "error"
            self._arrived.put_nowait(error)
        finally:
            metrics.in_flight.dec()
            metrics.generation_seconds.labels(model, outcome).observe(time.monotonic() - started)


def _read(index: int, step: Step, text: TextStream, stops: StopStrings) -> Delta:
    """Read a step token by token, so that none after a stop string is counted."""
    delta = Delta(index, finish_reason=step.finish_reason)
    for id_ in step.ids:
        delta.ids.append(id_)
        delta.text += stops.add(text.add([id_]))
        if stops.found:
            break
    if step.finish_reason and not stops.found:
        delta.text += stops.add(text.add([], last=True), last=True)
    if stops.found:
        delta.finish_reason = "stop"
    delta.log_probs += step.log_probs[: len(delta.ids)]
    return delta
