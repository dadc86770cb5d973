"""trtllm-serve with the PyTorch backend: its options, its configuration and /v1/completions.

It is greedy whatever a request says, and records each request so that tests can read the rest.
"""

import argparse
import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import standin
import yaml

import tensorrt_llm
from tensorrt_llm import _lora
from tensorrt_llm._convert import Converted, Mapping, _load_tokenizer
from tensorrt_llm._model import Model
from tensorrt_llm.models.modeling_utils import QuantConfig

SIZES = "tensor_parallel_size pipeline_parallel_size max_batch_size max_input_len max_seq_len"
CACHE = "max_tokens host_cache_size tokens_per_block"
OPTIONS = {
    **dict.fromkeys([*SIZES.split(), "max_num_tokens"], int),
    "enable_chunked_prefill": bool,
    "scheduler_config": {"capacity_scheduler_policy": str},
    "kv_cache_config": dict.fromkeys(CACHE.split(), int)
    | {"free_gpu_memory_fraction": float, "enable_block_reuse": bool, "max_attention_window": list},
    "lora_config": dict.fromkeys(["max_lora_rank", "max_loras", "max_cpu_loras"], int)
    | {"lora_target_modules": list},
}
REQUEST = {
    **dict.fromkeys(["max_tokens", "top_k", "seed", "logprobs"], int),
    **dict.fromkeys(["temperature", "top_p", "presence_penalty", "frequency_penalty"], int | float),
    **dict.fromkeys(["stream", "detokenize", "ignore_eos", "include_stop_str_in_output"], bool),
    **dict.fromkeys(["prompt", "stop_token_ids"], list),
    "model": str,
    "lora_request": {"lora_name": str, "lora_int_id": int, "lora_path": str},
}


def check_fields(given, known):
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"{name}: Extra inputs are not permitted")
        if isinstance(known[name], dict):
            check_fields(value, known[name])
        elif not isinstance(value, known[name]):
            raise ValueError(f"{name}: Input should be a valid {known[name]}")


class Service:
    def __init__(self, model, tokenizer, options):
        check_fields(options, OPTIONS)
        policy = options["scheduler_config"]["capacity_scheduler_policy"]
        assert policy in ("GUARANTEED_NO_EVICT", "MAX_UTILIZATION")
        assert tensorrt_llm.mpi_world_size() == 1, "it starts its own workers"
        ranks = options["tensor_parallel_size"] * options["pipeline_parallel_size"]
        assert ranks <= len(standin.gpus()), "invalid device ordinal"
        if standin.has_fault("out of memory"):
            raise RuntimeError("CUDA out of memory")
        if standin.HAS_ENGINES:
            _load_tokenizer(tokenizer)
        config = json.loads(Path(model, "config.json").read_text())
        whole = Converted(model, config["torch_dtype"], Mapping(), QuantConfig())
        self.model, self.options = Model(whole.config, [whole.tensors()]), options
        self.end_id, self.adapters = end_id_of(tokenizer), {}
        telemetry = "TRTLLM_NO_USAGE_STATS" not in os.environ
        standin.record("serve", options=options, dtype=config["torch_dtype"], telemetry=telemetry)

    def adapter(self, asked):
        """Without lora_config it is ignored, and a reused id keeps its first weights."""
        room = self.options.get("lora_config")
        if not (asked and room) or standin.has_fault("adapter ignored"):
            return {}
        if not Path(asked["lora_path"]).exists():
            raise ValueError(f"lora_path ({asked['lora_path']}) does not exist.")
        if asked["lora_int_id"] not in self.adapters:
            rows = _lora.read_peft(asked["lora_path"], room["lora_target_modules"])
            assert all(len(a) <= room["max_lora_rank"] for _, _, a, _ in rows), "Invalid low_rank"
            self.adapters[asked["lora_int_id"]] = _lora.split_by_shapes(rows, 1)
        return self.adapters[asked["lora_int_id"]]

    def choices(self, body):
        """One for each token. An end id is part of the answer, and so is a stop id if asked."""
        check_fields(body, REQUEST)
        assert (body["stream"], body["detokenize"]) == (True, False), (
            "the stand-in only streams ids"
        )
        if body.get("logprobs") and standin.HAS_ENGINES:
            raise ValueError("logprobs is not supported")
        prompt, options = body["prompt"], self.options
        if len(prompt) > options["max_num_tokens"] and not options["enable_chunked_prefill"]:
            raise ValueError("The sum of prompt length should not exceed max_num_tokens")
        stops = [] if body.get("ignore_eos") else body.get("stop_token_ids", [])
        end_id = -1 if body.get("ignore_eos") else self.end_id
        count = min(body["max_tokens"], options["max_seq_len"] - len(prompt))
        adapter = self.adapter(body.get("lora_request"))
        ids, reason, values = self.model.generate(
            prompt, count, end_id, [[id_] for id_ in stops], adapter
        )
        ids += [end_id] * (reason == "END_ID")
        if reason == "STOP_WORDS" and not body.get("include_stop_str_in_output"):
            ids.pop()
        assert len(ids) == len(values) or not body.get("logprobs"), "different lengths"
        reasons = [*[None] * (len(ids) - 1), "length" if reason == "LENGTH" else "stop"]
        return [
            {
                "index": 0,
                "text": "",
                "token_ids": [id_],
                "logprobs": {"token_logprobs": [value]} if body.get("logprobs") else None,
                "finish_reason": finish_reason,
            }
            for id_, value, finish_reason in zip(ids, values, reasons, strict=False)
        ]


def end_id_of(tokenizer):
    """Only the tokenizer's own, where a model may declare several."""
    token = json.loads(Path(tokenizer, "tokenizer_config.json").read_text())["eos_token"]
    added = json.loads(Path(tokenizer, "tokenizer.json").read_text())["added_tokens"]
    return next(each["id"] for each in added if each["content"] == token)


class Handler(BaseHTTPRequestHandler):
    def begin(self, status, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        self.begin(404 if self.path != "/health" else 503 if is_set("executor dead") else 200)

    def do_POST(self):
        assert self.path == "/v1/completions"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        standin.record("complete", body=body)
        try:
            choices = self.server.service.choices(body)
        except (ValueError, AssertionError) as error:
            self.begin(400)
            refusal = {"object": "error", "message": str(error), "type": "BadRequestError"}
            self.wfile.write(json.dumps(refusal).encode())
            return
        self.begin(200, "text/event-stream")
        try:
            for choice in choices[: 1 if is_set("stream cut") else None]:
                chunk = {"object": "text_completion", "model": "model", "choices": [choice]}
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
                time.sleep(0.05 * is_set("slow"))
            self.wfile.write(b"data: [DONE]\n\n")
        except ConnectionError:
            standin.record("abort")


def is_set(fault):
    """Unlike `has_fault`, this sees a change while the server runs."""
    return standin.read_settings()["fault"] == fault


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--host", choices=["127.0.0.1"], required=True)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--backend", choices=["pytorch"], default="pytorch")
    parser.add_argument("--config", "--extra_llm_api_options", type=Path, required=True)
    given = parser.parse_args()
    service = Service(given.model, given.tokenizer, yaml.safe_load(given.config.read_text()))
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer((given.host, given.port), Handler)
    server.service = service
    server.serve_forever()


if __name__ == "__main__":
    main()
