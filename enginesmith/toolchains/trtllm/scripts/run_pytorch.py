"""Runs a model in the PyTorch backend of 1.x. Usage: run_pytorch.py JOB.json RESULTS.jsonl"""

import json
import sys
import time
from pathlib import Path
from typing import Any


def load(job: dict[str, Any]) -> Any:
    from tensorrt_llm import LLM

    try:
        from tensorrt_llm.lora_helper import LoraConfig
    except ImportError:  # 1.0
        from tensorrt_llm.lora_manager import LoraConfig

    options = {}
    if job["lora_dirs"]:
        options["lora_config"] = LoraConfig(
            lora_dir=job["lora_dirs"][:1],  # it takes one here, and the rest with requests
            lora_target_modules=job["lora"]["modules"],
            max_lora_rank=job["lora"]["max_rank"],
            max_loras=len(job["lora_dirs"]),
            max_cpu_loras=len(job["lora_dirs"]),
        )
    return LLM(
        model=job["model_dir"],
        dtype=job["dtype"],
        tensor_parallel_size=job["tp_size"],
        pipeline_parallel_size=job["pp_size"],
        skip_tokenizer_init=True,
        trust_remote_code=False,
        **job["limits"],
        **options,
    )


def generate(llm: Any, job: dict[str, Any], batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
    from tensorrt_llm import SamplingParams
    from tensorrt_llm.executor import LoRARequest

    def sampling(request: dict[str, Any]) -> Any:
        return SamplingParams(
            max_tokens=request["max_new_tokens"],
            top_k=1,
            end_id=request["end_id"],
            pad_id=max(request["end_id"], 0),
            stop_token_ids=request["stop_ids"] or None,
            detokenize=False,
            logprobs=1 if job["log_probs"] else None,
        )

    def adapter(number: int) -> Any:
        return LoRARequest(str(number), number, job["lora_dirs"][number]) if number >= 0 else None

    outputs = llm.generate(
        [{"prompt_token_ids": request["prompt_ids"]} for request in batch],
        [sampling(request) for request in batch],
        lora_request=[adapter(request["adapter"]) for request in batch],
        use_tqdm=False,
    )
    return [
        {
            "tokens": [*output.prompt_token_ids, *output.outputs[0].token_ids],
            "hit_length": output.outputs[0].finish_reason == "length",
            "log_probs": chosen_log_probs(output.outputs[0]),
        }
        for output in outputs
    ]


def chosen_log_probs(completion: Any) -> list[float | None]:
    """The backend gives, for each step, a mapping from the likeliest ids to their values."""
    steps = zip(completion.token_ids, completion.logprobs or (), strict=False)
    return [step[id_].logprob if id_ in step else None for id_, step in steps]


def run(job: dict[str, Any], results_path: str) -> None:
    with load(job) as llm, Path(results_path).open("w", buffering=1) as results:
        began = time.perf_counter()
        for batch in job["batches"]:
            submitted = time.perf_counter()
            try:
                outcomes = generate(llm, job, batch)
            except (RuntimeError, ValueError) as error:
                outcomes = [{"error": str(error)}] * len(batch)
            seconds = time.perf_counter() - submitted
            for request, outcome in zip(batch, outcomes, strict=True):
                line = {"index": request["index"], "seconds": seconds, **outcome}
                print(json.dumps(line), file=results)
        print(json.dumps({"total_seconds": time.perf_counter() - began}), file=results)


if __name__ == "__main__":  # the backend's workers import this file again
    run(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
