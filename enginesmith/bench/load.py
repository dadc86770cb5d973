"""Measures an OpenAI endpoint at each level of load, in rounds."""

import json
import logging
import math
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from enginesmith.bench.dataset import NO_ADAPTER, Sample
from enginesmith.bench.metrics import Timing, summarize
from enginesmith.bench.result import Level
from enginesmith.bench.settings import BenchSettings, Load
from enginesmith.errors import StageError
from enginesmith.processes import Child, describe_exit

log = logging.getLogger(__name__)

_CLIENT = Path(__file__).with_name("client.py")


@dataclass(frozen=True)
class Served:
    """A running endpoint, and what it takes."""

    url: str
    model: str
    adapters: Sequence[str]
    vocab_size: int
    why_failed: Callable[[], str | None]


def measure_levels(
    served: Served, samples: list[Sample], settings: BenchSettings, folder: Path, deadline: float
) -> list[Level]:
    """Return a level for each of the settings' loads. Raises StageError if any request fails.

    `deadline` is by `time.monotonic`. Each round's requests and times stay in `folder`.
    """
    draw = random.Random(f"prompts {settings.seed}")

    def send(name: str, load: Load, chosen: list[Sample]) -> list[Timing]:
        # A server that caches prefixes would answer a repeated prompt too quickly.
        bodies = [_body(served, each, None if settings.prompts else draw) for each in chosen]
        job: dict[str, Any] = {"url": served.url, "bodies": bodies, "concurrency": load.concurrency}
        if load.request_rate:
            job["arrivals"] = arrivals(len(chosen), load.request_rate, settings.seed)
        try:
            return _run_client(job, folder / name, served.why_failed, deadline)
        except StageError as error:
            raise StageError(f"The benchmark failed in {name}, at {load.label}. {error}") from None

    widest = max(settings.concurrency, default=1)
    task_ids = len({sample.task_id for sample in samples})
    send("warm-up", Load(concurrency=widest), samples[: max(widest, task_ids)])
    sent = {load: samples[: settings.requests_at(load)] for load in settings.loads}
    rounds: dict[Load, list[list[Timing]]] = {load: [] for load in sent}
    # The levels take turns, so that a slow spell of the machine shows as noise in all of them.
    for number in range(1, settings.rounds + 1):
        for index, (load, chosen) in enumerate(sent.items(), start=1):
            log.info("Round %d of %d at %s", number, settings.rounds, load.label)
            rounds[load].append(send(f"round-{number}-level-{index}", load, chosen))
    return [
        summarize(load, rounds[load], sum(len(each.input_ids) for each in chosen), settings.limits)
        for load, chosen in sent.items()
    ]


def arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Return the seconds at which requests arrive: a Poisson process, scaled to the exact rate."""
    uniform = random.Random(f"arrivals {seed}").random
    times = [0.0, *accumulate(-math.log(1 - uniform()) for _ in range(count))]
    return [each * count / rate / times[-1] for each in times[:-1]]


def _body(served: Served, sample: Sample, draw: random.Random | None) -> dict[str, Any]:
    ids = sample.input_ids
    return {
        "model": served.model if sample.task_id == NO_ADAPTER else served.adapters[sample.task_id],
        "prompt": [int(draw.random() * served.vocab_size) for _ in ids] if draw else ids,
        "max_tokens": sample.output_len,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _run_client(
    job: dict[str, Any], folder: Path, why_failed: Callable[[], str | None], deadline: float
) -> list[Timing]:
    folder.mkdir()
    job_file, results = folder / "requests.json", folder / "times.json"
    job_file.write_text(json.dumps(job), encoding="utf-8")
    command: list[str | Path] = [sys.executable, "-P", _CLIENT, job_file, results]
    with Child(command, folder / "client.log") as client:
        while (status := client.process.poll()) is None:
            if failure := why_failed():
                raise StageError(failure)
            if time.monotonic() > deadline:
                raise StageError("It timed out. Raise timeout_seconds, or send fewer requests.")
            with suppress(subprocess.TimeoutExpired):
                client.process.wait(1)
    if status:
        said = client.tail().splitlines() or [f"Its client {describe_exit(status)}."]
        raise StageError(why_failed() or said[-1])
    return [Timing(**timing) for timing in json.loads(results.read_bytes())]
