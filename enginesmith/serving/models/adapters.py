"""Adapters by name: the engine gets an adapter's weights only when it lacks them."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from .protocol import CACHE_FULL, NOT_CACHED, Arrays, RequestError

Engine = Callable[[Arrays], Iterator[Arrays]]

_PATIENCE_SECONDS = 300


class Adapters:
    """The release's adapters, as they were when the model was loaded."""

    def __init__(self, folder: Path, task_ids: dict[str, int]) -> None:
        self._task_ids = task_ids
        # Opened now, because a fetch may replace the files before an adapter is first asked for.
        self._arrays = {name: _open(folder / name) for name in task_ids}

    def applied(self, name: str, engine: Engine) -> Engine:
        """`engine`, answering with the named adapter."""
        if name not in self._task_ids:
            known = f"It has: {', '.join(self._task_ids)}." if self._task_ids else "It has none."
            raise RequestError(f"This release has no adapter named {name!a}. {known}")
        return lambda inputs: self._generate(name, engine, inputs)

    def _generate(self, name: str, engine: Engine, inputs: Arrays) -> Iterator[Arrays]:
        # Only the engine knows what it has evicted, so ask by id first, every time.
        inputs = {**inputs, "lora_task_id": np.array([[self._task_ids[name]]], np.uint64)}
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.02
        while True:
            replies = engine(inputs)
            try:
                first = next(replies)
                break
            except (RequestError, RuntimeError) as error:
                if NOT_CACHED in str(error) and "lora_weights" not in inputs:
                    inputs |= {key: np.array(array) for key, array in self._arrays[name].items()}
                elif CACHE_FULL in str(error) and time.monotonic() < deadline:
                    time.sleep(pause)  # every cached adapter is in use; one will finish
                    pause = min(2 * pause, 0.5)
                else:
                    raise
        yield first
        yield from replies


def _open(folder: Path) -> Arrays:
    weights = np.load(folder / "model.lora_weights.npy", mmap_mode="r")
    if weights.dtype.kind == "V":  # how .npy files hold bfloat16
        weights = weights.view(np.uint16)
    return {"lora_weights": weights, "lora_config": np.load(folder / "model.lora_config.npy")}
