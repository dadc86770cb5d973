"""Measures an engine by sending one full batch after another to a runtime."""

import math
from pathlib import Path
from statistics import fmean

from enginesmith.bench.dataset import NO_ADAPTER, Sample
from enginesmith.bench.result import Latency, Measurement
from enginesmith.engine.info import Limits
from enginesmith.engine.runtime import Answer, Bundle, Request, Runtime
from enginesmith.errors import StageError


def measure_runtime(
    runtime: Runtime, bundle: Bundle, samples: list[Sample], workdir: Path, timeout_seconds: float
) -> Measurement:
    """Time the samples in a runtime. Their task ids take the bundle's adapters in turn."""
    adapters = list(bundle.adapters)
    requests = [
        Request(
            id=str(index),
            prompt_ids=tuple(sample.input_ids),
            max_new_tokens=sample.output_len,
            adapter=None
            if sample.task_id == NO_ADAPTER
            else adapters[sample.task_id % len(adapters)],
        )
        for index, sample in enumerate(samples)
    ]
    batches = _fill_batches(requests, runtime.limits(bundle.engine))
    warm_up = [request.model_copy(update={"id": f"warm-up {request.id}"}) for request in batches[0]]
    recording = runtime.run(bundle, [warm_up, *batches], workdir, timeout_seconds)
    if recording.failure:
        raise StageError(f"The benchmark failed. {recording.failure}")
    answers = {answer.id: answer for answer in recording.answers}
    sent = [*warm_up, *requests]
    if problems := [p for request in sent if (p := _problem(request, answers.get(request.id)))]:
        raise StageError(
            f"The benchmark failed: {len(problems)} of {len(sent)} requests, warm-up included, "
            f"went wrong in the {runtime.name} runtime. The first: {problems[0]}"
        )
    times = [[answers[request.id].seconds or 0 for request in batch] for batch in batches]
    ordered = sorted(1000 * seconds for batch in times for seconds in batch)
    percentiles = {f"p{p}": ordered[math.ceil(p * len(ordered) / 100) - 1] for p in (50, 90, 99)}
    latency = Latency(mean=fmean(ordered), **percentiles)
    return Measurement(f"{runtime.name} runtime", sum(max(batch) for batch in times), latency)


def _fill_batches(requests: list[Request], limits: Limits) -> list[list[Request]]:
    batches: list[list[Request]] = [[]]
    for request in requests:
        batch = [*batches[-1], request]
        prompts = [len(each.prompt_ids) for each in batch]
        if (
            len(batch) <= limits.max_batch_size
            and sum(prompts) <= limits.max_num_tokens
            and max(prompts) + max(each.max_new_tokens for each in batch) <= limits.max_seq_len
        ):
            batches[-1] = batch
        else:
            batches.append([request])
    return batches


def _problem(request: Request, answer: Answer | None) -> str | None:
    if answer is None:
        return "it got no answer."
    if answer.finish_reason == "error":
        return answer.error or "it failed without a reason."
    if len(answer.output_ids) != request.max_new_tokens:
        return f"it got {len(answer.output_ids)} tokens, not {request.max_new_tokens}."
    return None if answer.seconds else "it was not timed."
