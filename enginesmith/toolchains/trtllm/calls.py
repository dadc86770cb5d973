"""Groups requests into the calls that TensorRT-LLM's runners take, and reads their results."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from enginesmith.engine.info import Limits
from enginesmith.engine.runtime import Answer, Batch, Request
from enginesmith.toolchains.trtllm.explanations import advice_for

NO_END_ID = -1
_CACHED_ADAPTERS = 8  # ModelRunnerCpp sizes its cache for no more


def numbered(batches: Sequence[Batch], adapters: Sequence[str]) -> list[list[dict[str, Any]]]:
    """Requests as the scripts read them. One id can end a request; the rest are stop words."""
    rows: list[list[dict[str, Any]]] = []
    count = 0
    for batch in batches:
        rows.append(
            [
                {
                    "index": count + position,
                    "prompt_ids": request.prompt_ids,
                    "max_new_tokens": request.max_new_tokens,
                    "end_id": request.end_ids[0] if request.end_ids else NO_END_ID,
                    "stop_ids": request.end_ids[1:],
                    "adapter": adapters.index(request.adapter) if request.adapter else -1,
                }
                for position, request in enumerate(batch)
            ]
        )
        count += len(batch)
    return rows


def split_into_calls(
    batch: list[dict[str, Any]], limits: Limits, *, one_pass: bool
) -> Iterator[list[dict[str, Any]]]:
    """A runner's call has one length and one set of end ids, and fails or passes as a whole.

    With `one_pass`, all of a call's prompts must also fit max_num_tokens together.
    """

    def fits(call: list[dict[str, Any]]) -> bool:
        lengths = [len(row["prompt_ids"]) for row in call]
        return (
            len(call) <= limits.max_batch_size
            and max(lengths) <= limits.max_input_len
            and max(lengths) + max(row["max_new_tokens"] for row in call) <= limits.max_seq_len
            and (not one_pass or sum(lengths) <= limits.max_num_tokens)
            and len({(row["end_id"], row["stop_ids"]) for row in call}) == 1
            and len({row["adapter"] for row in call} - {-1}) <= _CACHED_ADAPTERS
        )

    call: list[dict[str, Any]] = []
    for row in sorted(batch, key=lambda row: (row["end_id"], row["stop_ids"])):
        if call and not fits([*call, row]):
            yield call
            call = []
        call.append(row)
    if call:
        yield call


def read_results(path: Path) -> list[dict[str, Any]]:
    """The lines that were finished before the runtime ended, however it ended."""
    lines = path.read_text(errors="replace").split("\n") if path.exists() else [""]
    return [json.loads(line) for line in lines[:-1]]


def answer_from(request: Request, result: dict[str, Any]) -> Answer:
    """`tokens` starts with the prompt, and ends with a stop word if one was generated."""
    if "error" in result:
        error = f"{result['error'].strip()} {advice_for(result['error'])}".strip()
        return Answer(id=request.id, finish_reason="error", error=error)
    prompt_length = len(request.prompt_ids)
    # A call runs to its longest request. Greedy output does not depend on where it will stop.
    output = result["tokens"][prompt_length:][: request.max_new_tokens]
    stopped = bool(output) and output[-1] in request.end_ids
    is_short = len(output) < request.max_new_tokens
    if is_short and result.get("hit_length"):
        return Answer(
            id=request.id,
            finish_reason="error",
            error=f"The runtime shortened the answer from {request.max_new_tokens} tokens to "
            f"{len(output)}, because the request exceeds the engine's max_seq_len.",
        )
    output = output[:-1] if stopped else output
    return Answer(
        id=request.id,
        prompt_ids=result["tokens"][:prompt_length],
        output_ids=output,
        log_probs=_log_probs(result.get("log_probs", []), len(output)),
        finish_reason="end" if stopped or is_short else "length",
        seconds=result["seconds"],
    )


def _log_probs(values: list[float | None], count: int) -> tuple[float | None, ...]:
    """Return one value for each of `count` tokens, or none if the runtime's cannot be true.

    All zeros are what a sampler gives that normalizes over the one token that greedy search keeps.
    """
    if len(values) < count or not any(values[:count]):
        return ()
    return tuple(v if v is not None and math.isfinite(v) else None for v in values[:count])
