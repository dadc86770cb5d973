"""Stands in for Triton's `tensorrtllm` backend, as a Python-based backend of a real server.

It counts upward from the prompt's last id; an adapter's first weight, read as bits, is the step.
Like the real one it shortens what is too long, and reports nothing that was not asked for.
"""

import json
import os

import numpy as np
import triton_python_backend_utils as pb_utils
from serving_models.protocol import int32, scalar, unpack_words
from serving_models.tensors import FINAL, read_tensors, release_tensors, response


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        folder = os.fsdecode(config["parameters"]["gpt_model_path"]["string_value"].encode())
        with open(f"{folder}/config.json") as file:  # noqa: PTH123
            self.max_seq_len = json.load(file)["build_config"]["max_seq_len"]
        self.is_draft = config["name"] == "tensorrt_llm_draft"
        self.steps = {None: 1}

    def execute(self, requests):
        for request in requests:
            sender, inputs = request.get_response_sender(), read_tensors(request.inputs())
            with open(os.environ["STANDIN_RECORD"] + "/requests", "a") as record:  # noqa: PTH123
                print(json.dumps({name: str(a.dtype) for name, a in inputs.items()}), file=record)
            task = scalar(inputs, "lora_task_id")
            if "lora_weights" in inputs:
                self.steps.setdefault(task, inputs["lora_weights"].view(np.uint16).item(0))
            if task not in self.steps:
                text = f"LoRA task {task} not found in cache. Please send LoRA weights with request"
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(text)), FINAL)
                continue
            prompt = inputs["input_ids"][0].tolist()
            ids = self.generate(inputs, prompt, self.steps[task])
            if scalar(inputs, "streaming"):
                pieces = [[id_] for id_ in ids] or [[]]
            else:
                pieces = [ids if scalar(inputs, "exclude_input_in_output") else prompt + ids]
            for index, piece in enumerate(pieces, start=1):
                outputs = {"output_ids": int32([[piece]]), "sequence_length": int32([[len(piece)]])}
                if scalar(inputs, "return_log_probs"):
                    outputs["cum_log_probs"] = np.array([[-0.5]], np.float32)
                sender.send(response(outputs), FINAL if index == len(pieces) else 0)

    def finalize(self):
        release_tensors()

    def generate(self, inputs, prompt, step):
        draft = inputs.get("draft_input_ids", int32([[]]))[0].tolist()
        ids = []
        while len(ids) < min(scalar(inputs, "request_output_len"), self.max_seq_len - len(prompt)):
            token = ((prompt + ids)[-1] + step) % 260
            token += self.is_draft and token % 10 == 0
            if token == scalar(inputs, "end_id"):
                break
            ids.append(token)
            stopped = any(ids[-len(w) :] == w for w in unpack_words(inputs, "stop_words_list"))
            if stopped or (draft and ids != draft[: len(ids)]):
                break
        return ids
