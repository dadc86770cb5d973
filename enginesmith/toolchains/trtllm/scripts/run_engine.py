"""Runs an engine in ModelRunner or ModelRunnerCpp. Usage: run_engine.py JOB.json RESULTS.jsonl

Every rank makes every call; rank 0 writes the results.
"""

import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any


def load(job: dict[str, Any], rank: int) -> Any:
    from tensorrt_llm.runtime import ModelRunner, ModelRunnerCpp

    common = {"rank": rank, "lora_dir": job["lora_dirs"] or None}
    if job["runner"] == "python":
        return ModelRunner.from_dir(job["engine_dir"], **common)
    return ModelRunnerCpp.from_dir(
        job["engine_dir"],
        **common,
        max_input_len=job["max_input_len"],
        max_attention_window_size=job["attention_windows"] or None,
        kv_cache_enable_block_reuse=job["reuse_kv_cache"],
    )


def generate(runner: Any, job: dict[str, Any], call: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each request's prompt and output, without padding. Only rank 0 is sure to get them."""
    import torch

    options: dict[str, Any] = {}
    if job["lora_dirs"]:
        options["lora_uids"] = [str(request["adapter"]) for request in call]
    if call[0]["stop_ids"]:
        options["stop_words_list"] = [[[id_] for id_ in request["stop_ids"]] for request in call]
    if job["runner"] == "python" and job["attention_windows"]:
        options["max_attention_window_size"] = job["attention_windows"]
    if job["log_probs"]:
        options["output_log_probs"] = True
    with torch.no_grad():
        outputs = runner.generate(
            [torch.tensor(request["prompt_ids"], dtype=torch.int32) for request in call],
            max_new_tokens=max(request["max_new_tokens"] for request in call),
            end_id=call[0]["end_id"],
            pad_id=max(call[0]["end_id"], 0),
            top_k=1,
            temperature=1.0,
            num_beams=1,
            return_dict=True,
            output_sequence_lengths=True,
            **options,
        )
    if "output_ids" not in (outputs or ()):
        return []
    results = []
    for i, (length,) in enumerate(outputs["sequence_lengths"].tolist()):
        results.append({"tokens": outputs["output_ids"][i][0][:length].tolist()})
        if job["log_probs"]:  # ModelRunner stores them by position in the whole sequence
            start = len(call[i]["prompt_ids"])
            results[i]["log_probs"] = outputs["log_probs"][i][0][start:length].tolist()
    return results


def run(job: dict[str, Any], results_path: str) -> None:
    import tensorrt_llm

    rank = tensorrt_llm.mpi_rank()
    runner = load(job, rank)
    with Path(results_path if rank == 0 else os.devnull).open("w", buffering=1) as results:
        began = time.perf_counter()
        for call in job["calls"]:
            submitted = time.perf_counter()
            outcomes: list[dict[str, Any]]
            try:
                outcomes = generate(runner, job, call)
            except RuntimeError as error:
                # ModelRunner's ranks work in step, so it survives only what they all refuse.
                if job["runner"] == "python" and "exceeds the engine" not in str(error):
                    raise
                outcomes = [{"error": str(error)}] * len(call)
            seconds = time.perf_counter() - submitted
            for request, outcome in zip(call, outcomes, strict=False):
                line = {"index": request["index"], "seconds": seconds, **outcome}
                print(json.dumps(line), file=results)
        print(json.dumps({"total_seconds": time.perf_counter() - began}), file=results)


if __name__ == "__main__":
    try:
        run(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # a normal exit would wait in MPI_Finalize for ranks that wait for this one
