"""Stands in for gptManagerBenchmark: the same flags, inputs, refusals and CSV, but no engine.

STAND_IN_FAULT chooses a way to fail.
"""

import argparse
import json
import math
import os
import sys
from pathlib import Path

import numpy as np

MODULE_IDS = {"attn_q": 1, "attn_k": 2, "attn_v": 3, "attn_dense": 4}
MODULE_IDS |= {"mlp_h_to_4h": 5, "mlp_4h_to_h": 6, "mlp_gate": 7}
DTYPES = {"float16": "<f2", "bfloat16": "|V2"}
FAULT = os.environ.get("STAND_IN_FAULT")


def require(condition, message):
    if not condition:
        sys.exit(f"terminate called after throwing an instance of 'TllmException': {message}")


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("engine_dir", "dataset", "output_csv"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--type", choices=["inflight", "static"])
    parser.add_argument("--eos_id", type=int, default=-1)
    parser.add_argument("--lora_dir", type=Path)
    parser.add_argument("--lora_host_cache_bytes", type=int, default=2 << 30)
    parser.add_argument("--lora_num_device_mod_layers", type=int, default=0)
    parser.add_argument("--concurrency", type=int)
    parser.add_argument("--max_attention_window", type=lambda text: [*map(int, text.split(","))])
    parser.add_argument("--enable_kv_cache_reuse", choices=["true", "false"], default="false")
    return parser.parse_args()


def preload(arguments, model, lora):
    """The task ids that are still in the host cache once every adapter has been sent."""
    tp_size, hidden = model["mapping"]["tp_size"], model["hidden_size"]
    kv, inner = model["num_key_value_heads"] * model["head_size"], model["intermediate_size"]
    cut = {1: hidden, 2: kv, 3: kv, 4: hidden, 5: inner, 6: inner, 7: inner}
    enabled = [MODULE_IDS[name] for name in lora["lora_target_modules"]]
    sizes = {module: hidden + cut[module] // tp_size for module in enabled}
    width = min(sizes.values())
    one_adapter = model["num_hidden_layers"] * len(enabled) * min(64, lora["max_lora_rank"])
    require(arguments.lora_num_device_mod_layers >= one_adapter, "device cache is too small")
    cached, used = set(), 0
    folders = filter(Path.is_dir, arguments.lora_dir.rglob("*")) if arguments.lora_dir else ()
    for folder in folders:
        require(folder.name.isdigit(), "stoi")
        weights = np.load(folder / "model.lora_weights.npy")
        [rows] = np.load(folder / "model.lora_config.npy")
        require(weights.dtype.str == DTYPES[model["dtype"]], "Expected lora weights of model dtype")
        for module, _, rank in rows.tolist():
            require(module in enabled and rank <= lora["max_lora_rank"], "Invalid low_rank")
            used += rank * math.ceil(sizes[module] / width) * width * weights.itemsize
        if used <= arguments.lora_host_cache_bytes:
            cached.add(int(folder.name))
    return cached


def main():
    arguments = parse_arguments()
    engine = json.loads((arguments.engine_dir / "config.json").read_text())
    model, build = engine["pretrained_config"], engine["build_config"]
    ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
    require(ranks == model["mapping"]["world_size"], "mpiSize == tp * pp")
    if os.environ.get("OMPI_COMM_WORLD_RANK", "0") != "0":
        return
    require(FAULT != "crash", "CUDA runtime error: out of memory")
    reuses = arguments.enable_kv_cache_reuse == "true"
    require(reuses or not build["max_draft_len"], "KV cache block reuse must be enabled")
    has_lora = build["plugin_config"]["lora_plugin"]
    cached = preload(arguments, model, build["lora_config"]) if has_lora else set()
    if FAULT == "evicted":
        cached.remove(0)
    if FAULT == "logged":
        print("[TensorRT-LLM][ERROR] Encountered an error when fetching new request")
    samples, errors = json.loads(arguments.dataset.read_text())["samples"], 0
    for sample in samples:
        ids, task_id = sample["input_ids"], sample["task_id"]
        require(0 < len(ids) <= build["max_num_tokens"], "prompt is too long")
        require(len(ids) + sample["output_len"] <= build["max_seq_len"], "output was shortened")
        require(all(0 <= id_ < model["vocab_size"] for id_ in ids), "token id out of range")
        errors += task_id >= 0 and task_id not in cached
    row = {"num_samples": len(samples) - errors, "num_error_samples": errors}
    row["total_latency(ms)"] = 2000
    for name, value in {"avg": 60, "p99": 99, "p90": 90, "p50": 50}.items():
        row[f"{name}_sequence_latency(ms)"] = value
    if FAULT != "no results":
        arguments.output_csv.write_text(f"{','.join(row)},\n{','.join(map(str, row.values()))}\n")


if __name__ == "__main__":
    main()
