"""A seeded set of requests that fit an engine, and the adapter folder that their task ids name."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import NormalDist, fmean

from enginesmith.bench.settings import BenchSettings
from enginesmith.engine.info import Limits
from enginesmith.errors import InputError

NO_ADAPTER = -1


@dataclass(frozen=True)
class Sample:
    """By gptManagerBenchmark's names."""

    input_ids: list[int]
    output_len: int
    task_id: int


@dataclass(frozen=True)
class Workload:
    """The lengths of a benchmark's requests, in tokens."""

    input_mean: int
    output_mean: int
    longest_input: int
    longest_request: int
    """Its prompt and its answer together."""


def check_benchmark(
    settings: BenchSettings, limits: Limits, adapters: int, *, streams: bool = True
) -> None:
    """Refuse settings that an engine with these limits and this many adapters cannot run."""
    if settings.under_load:
        _check_load(settings, adapters, streams)
    input_mean, output_mean = _means(settings, limits)
    if input_mean > _longest_prompt(limits) or input_mean + output_mean > limits.max_seq_len:
        raise InputError(
            f"benchmark: input_mean {input_mean} and output_mean {output_mean} do not fit the "
            f"engine, which takes prompts of {_longest_prompt(limits)} tokens and "
            f"{limits.max_seq_len} in all. Lower them, or raise the engine's limits."
        )
    if settings.task_ids and not adapters:
        raise InputError(
            f"benchmark: task_ids is {settings.task_ids}, but there is no unmerged adapter whose "
            "weights they could name. Add one, or remove task_ids."
        )
    if settings.task_ids and settings.task_ids > settings.requests:
        raise InputError(
            f"benchmark: {settings.requests} requests cannot cover {settings.task_ids} task ids. "
            "Raise requests or lower task_ids."
        )


def _check_load(settings: BenchSettings, adapters: int, streams: bool) -> None:
    if settings.prompts and (settings.input_mean or settings.input_stdev is not None):
        raise InputError(
            "benchmark: your prompts have their own lengths. Remove input_mean and input_stdev."
        )
    if 0 < adapters < (settings.task_ids or 0):
        raise InputError(
            f"benchmark: task_ids is {settings.task_ids}, but a served release has one for each "
            f"adapter, which makes {adapters}. Lower it, or remove it."
        )
    if settings.limits and settings.limits.tpot_ms and not streams:
        raise InputError(
            "benchmark: limits.tpot_ms cannot be measured with `serving: {streaming: false}`, as "
            "answers arrive in one piece. Remove either."
        )
    slowest = settings.rounds * sum(settings.requests / rate for rate in {*settings.request_rate})
    if slowest > settings.timeout_seconds:
        raise InputError(
            f"benchmark: at these request rates, {settings.rounds} rounds of {settings.requests} "
            f"requests take {slowest:,.0f} s, over timeout_seconds, {settings.timeout_seconds:g}. "
            "Raise that, or send fewer requests."
        )


def encode_prompts(
    settings: BenchSettings,
    encode: Callable[[str], Sequence[int]] | None,
    vocab_size: int,
    limits: Limits,
) -> list[Sequence[int]]:
    """Return the settings' prompts as token ids, or refuse one that the engine cannot take.

    `encode` is None for a model without a tokenizer.
    """
    encoded = []
    for number, prompt in enumerate(settings.prompts, start=1):
        subject = f"benchmark: prompt {number}"
        if not isinstance(prompt, str):
            ids: Sequence[int] = prompt
        elif encode:
            ids = encode(prompt)
        else:
            raise InputError(f"{subject} is text, but the model has no tokenizer. Give token ids.")
        if not 0 < len(ids) <= _longest_prompt(limits):
            raise InputError(
                f"{subject} has {len(ids):,} tokens, but the engine takes from 1 to "
                f"{_longest_prompt(limits):,}. Change it, or raise the engine's limits."
            )
        if max(ids) >= vocab_size:
            raise InputError(
                f"{subject} holds token id {max(ids)}. Use ids from 0 to {vocab_size - 1}."
            )
        encoded.append(ids)
    return encoded


def workload(
    settings: BenchSettings, limits: Limits, prompts: Sequence[Sequence[int]] = ()
) -> Workload:
    """Return the lengths of the requests that an engine with these limits would get.

    `prompts` are the settings' own, as token ids.
    """
    samples = make_dataset(settings, limits, 1, 0, prompts)
    inputs = [len(sample.input_ids) for sample in samples]
    input_mean, output_mean = _means(settings, limits)
    return Workload(
        input_mean=round(fmean(inputs)) if prompts else input_mean,
        output_mean=output_mean,
        longest_input=max(inputs),
        longest_request=max(len(sample.input_ids) + sample.output_len for sample in samples),
    )


def _longest_prompt(limits: Limits) -> int:
    return min(limits.max_input_len, limits.max_num_tokens, limits.max_seq_len - 1)


def _means(settings: BenchSettings, limits: Limits) -> tuple[int, int]:
    room = limits.max_seq_len - (settings.output_mean or 0)
    input_mean = settings.input_mean or min(128, _longest_prompt(limits) // 2, room // 2)
    output_mean = settings.output_mean or min(32, (limits.max_seq_len - input_mean) // 2)
    return max(1, input_mean), max(1, output_mean)


def make_dataset(
    settings: BenchSettings,
    limits: Limits,
    vocab_size: int,
    task_ids: int,
    prompts: Sequence[Sequence[int]] = (),
) -> list[Sample]:
    """Return enough requests for the largest level. They take the task ids in turn.

    Lengths are normal, and cut to the limits. Given prompts are taken in a seeded order.
    """
    # Only `random()` is promised to give the same numbers in every version of Python.
    uniform = random.Random(settings.seed).random

    def length(mean: int, stdev: float | None, most: int) -> int:
        spread = NormalDist().inv_cdf(max(uniform(), 1e-12)) * (
            mean / 4 if stdev is None else stdev
        )
        return round(max(1, min(most, mean + spread)))

    input_mean, output_mean = _means(settings, limits)
    given = cycle(sorted(prompts, key=lambda _: uniform()))
    samples = []
    for index in range(max([settings.requests, *settings.concurrency])):
        ids = list(next(given, ()))
        prompt = len(ids) or length(input_mean, settings.input_stdev, _longest_prompt(limits))
        output = length(output_mean, settings.output_stdev, limits.max_seq_len - prompt)
        ids = ids or [int(uniform() * vocab_size) for _ in range(prompt)]
        samples.append(Sample(ids, output, index % task_ids if task_ids else NO_ADAPTER))
    return samples


def lay_out_adapters(adapters: list[Path], task_ids: int, folder: Path) -> None:
    """Give every task id a folder of that name, with links to an adapter's files."""
    folder.mkdir()
    for task_id, adapter in zip(range(task_ids), cycle(adapters)):
        (folder / str(task_id)).mkdir()
        for file in adapter.iterdir():
            (folder / str(task_id) / file.name).symlink_to(file.resolve())
