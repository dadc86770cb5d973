"""The C++ runtime. Run as a module, it serves the stand-in's libtensorrt_llm.so over pipes."""

import json
import os
import sys

import standin

import tensorrt_llm
from tensorrt_llm import _arrays, _lora
from tensorrt_llm._model import check, load_engine

_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


class Executor:
    def __init__(self, engine_dir, *, reuse, window, lora_slots, build=standin.VERSION):
        self.model, self.build = load_engine(engine_dir, build)
        self.window, self.tasks = window, {}
        check(
            reuse or self.build["speculative_decoding_mode"] != 2,
            "KV cache block reuse must be enabled for speculative decoding target model",
        )
        lora = self.build["lora_config"]
        layers = self.model.config["num_hidden_layers"]
        one_adapter = layers * len(lora["lora_target_modules"]) * lora["max_lora_rank"]
        self.room = lora_slots // one_adapter if lora_slots and one_adapter else 1
        check(self.room, "Not enough space allocated to host LoRA cache to hold 1 max sized LoRA")

    def run(self, prompt, count, end_id, stop_words, task=None, weights=None, config=None):
        """Returns the prompt and output, the reason, and the log-probabilities."""
        longest = min(self.build["max_seq_len"] - 1, self.build["max_num_tokens"])
        plugins = self.build["plugin_config"]
        if not (plugins["context_fmha"] and plugins["remove_input_padding"]):
            longest = self.build["max_input_len"]
        check(
            len(prompt) <= longest,
            f"Prompt length ({len(prompt)}) exceeds maximum input length ({longest}). Set log "
            "level to info and check TRTGptModel logs for how maximum input length is set",
        )
        if weights is not None:
            shares = _lora.split_by_table(weights, config, self.model, self.build["lora_config"])
            self.tasks.pop(task, None)
            self.tasks = dict([*self.tasks.items(), (task, shares)][-self.room :])
        check(
            task is None or task in self.tasks,
            f"LoRA task {task} not found in cache. Please send LoRA weights with request",
        )
        count = min(count, self.build["max_seq_len"] - len(prompt))  # silently
        lora = self.tasks.get(task)
        output, *rest = self.model.generate(prompt, count, end_id, stop_words, lora, self.window)
        return prompt + output, *rest


def _answer(executor, request):
    weights = config = None
    standin.record("enqueue", task=request["task"], has_weights="weights" in request)
    if "weights" in request:
        dtype = executor.model.config["dtype"]
        check(request["dtype"] == dtype, "Expected lora weights to be the same data type")
        weights = _arrays.widen(bytes.fromhex(request["weights"]), _DTYPES[dtype])
        weights = weights.reshape(request["rows"], -1)
        config = list(zip(*[iter(request["config"])] * 3, strict=True))
    asked = (request[field] for field in ("prompt", "count", "end_id", "stop_words", "task"))
    tokens, reason, log_probs = executor.run(*asked, weights, config)
    return "\n".join(" ".join(map(str, line)) for line in ([reason, *tokens], log_probs))


def serve(engine_dir, build, reuse, window, lora_slots):
    with os.fdopen(3, "w", buffering=1) as replies:
        try:
            options = {"reuse": int(reuse), "lora_slots": int(lora_slots)}
            executor = Executor(engine_dir, build=build, window=json.loads(window), **options)
        except RuntimeError as error:
            sys.exit(print("ERROR", error, file=replies))
        standin.record("load", runner="executor", rank=tensorrt_llm.mpi_rank())
        print("READY", file=replies)
        for line in sys.stdin:
            try:
                print(_answer(executor, json.loads(line)), file=replies)
            except RuntimeError as error:
                print("ERROR", error, file=replies)


if __name__ == "__main__":
    serve(*sys.argv[1:])
