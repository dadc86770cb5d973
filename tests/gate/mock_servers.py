"""Loopback servers that speak as those do which cannot run here, around a real tiny model.

Each follows its original's source: trtllm-serve's serve/openai_protocol.py, openai_server.py and
postprocess_handlers.py, and the protocol.py files of vLLM and SGLang.
"""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from enginesmith.model.tokens import load_tokens

_OPENAI = {"model", "prompt", "messages", "max_tokens", "temperature", "logprobs", "top_logprobs"}
_OPENAI |= {"presence_penalty", "frequency_penalty"}
_TRTLLM = _OPENAI | {"top_k", "repetition_penalty", "stop_token_ids", "ignore_eos"}
_TRTLLM |= {"include_stop_str_in_output"}
_GENERATING = threading.Lock()


class Refused(Exception):
    pass


@cache
def _load(model_dir, adapter_dir):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)
    return PeftModel.from_pretrained(model, adapter_dir) if adapter_dir else model


@cache
def _generate(model_dir, adapter_dir, prompt, most, end_ids, penalty):
    """Return the ids, with the one that ended them, and their log-probabilities."""
    import torch

    model, ids, log_probs = _load(model_dir, adapter_dir), [], []
    while len(ids) < most and not (ids and ids[-1] in end_ids):
        with torch.no_grad():
            raw = model(torch.tensor([[*prompt, *ids]])).logits[0, -1]
        logits, seen = raw.clone(), list({*prompt, *ids})
        logits[seen] = torch.where(raw[seen] > 0, raw[seen] / penalty, raw[seen] * penalty)
        ids.append(int(logits.argmax()))
        log_probs.append(float(raw.log_softmax(0)[ids[-1]]))
    return ids, log_probs


@dataclass
class Plain:
    """Only what OpenAI documents: it refuses other fields, and answers in text."""

    model_dir: object
    adapters: dict = field(default_factory=dict)
    key: str | None = None
    context: int = 192
    template: str | None = None
    requests: list = field(default_factory=list)

    owner, fields, penalty = "someone", _OPENAI, 1.0
    lists_context = adds_bos_to_chat = False

    def __post_init__(self):
        self.tokens = load_tokens(self.model_dir)

    def cards(self):
        context = {"max_model_len": self.context} if self.lists_context else {}
        base = {"id": "served", "owned_by": self.owner, **context}
        return [base, *(base | {"id": name, "parent": "served"} for name in self.adapters)]

    def adapter(self, body):
        if body["model"] != "served" and body["model"] not in self.adapters:
            raise Refused(f"The model `{body['model']}` does not exist.")
        return self.adapters.get(body["model"])

    def end_ids(self, body):
        return self.tokens.end_ids

    def check(self, body):
        if self.fields and (unknown := body.keys() - self.fields):
            raise Refused(f"Extra inputs are not permitted: {unknown}")

    def complete(self, body):
        self.check(body)
        tokenizer, prompt = self.tokens.tokenizer, body.get("prompt")
        if is_chat := "messages" in body:
            options = {"tokenize": False, "add_generation_prompt": True}
            text = tokenizer.apply_chat_template(
                body["messages"], chat_template=self.template, **options
            )
            prompt = tokenizer.encode(text, add_special_tokens=self.adds_bos_to_chat)
        prompt = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if len(prompt) + body["max_tokens"] > self.context:
            raise Refused("The prompt and max_tokens exceed the maximum length.")
        assert body.get("temperature") == 0 or body.get("top_k") == 1, "it would sample"
        ends, penalty = tuple(self.end_ids(body)), body.get("repetition_penalty", self.penalty)
        order = (self.adapter(body), tuple(prompt), body["max_tokens"], ends, penalty)
        with _GENERATING:
            ids, log_probs = _generate(self.model_dir, *order)
        text = tokenizer.decode(ids, skip_special_tokens=True)
        choice = {"finish_reason": "stop" if ids[-1] in ends else "length"}
        choice |= {"message": {"content": text.strip()}} if is_chat else {"text": text}
        if body.get("logprobs"):
            listed = {"content": [{"token": "", "logprob": value} for value in log_probs]}
            choice["logprobs"] = listed if is_chat else {"token_logprobs": log_probs}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        reply = {"choices": [choice], "usage": usage}
        self.add_ids(body, reply, prompt, ids)
        return reply

    def add_ids(self, body, reply, prompt, ids):
        pass


class Vllm(Plain):
    """It ignores unknown fields, counts the end id, and takes a penalty from the model's files."""

    owner, fields, penalty, lists_context = "vllm", None, 1.5, True

    def add_ids(self, body, reply, prompt, ids):
        if body.get("return_token_ids"):
            reply["choices"][0]["token_ids"] = ids
            (reply if "messages" in body else reply["choices"][0])["prompt_token_ids"] = prompt


class Sglang(Vllm):
    """It takes any model's name, and finds an adapter's after a colon."""

    owner = "sglang"

    def check(self, body):
        if isinstance(body.get("prompt"), list) and len(body["prompt"]) > self.context - 6:
            raise Refused("The input is longer than the model's context length.")

    def adapter(self, body):
        return self.adapters.get(body["model"].partition(":")[2] or body.get("lora_path"))

    def add_ids(self, body, reply, prompt, ids):
        if body.get("return_token_ids"):
            reply["choices"][0] |= {"token_ids": ids, "prompt_token_ids": prompt}


class ThinkingVllm(Vllm):
    """From before `return_token_ids`, with a parser that moves a chat's answer elsewhere."""

    def add_ids(self, body, reply, prompt, ids):
        if message := reply["choices"][0].get("message"):
            message |= {"reasoning_content": message["content"][2:], "content": None}


class Trtllm016(Plain):
    """It stops at the tokenizer's EOS alone, and has no ids, adapters or scored completions."""

    owner, fields = "tensorrt_llm", _TRTLLM

    def cards(self):
        return super().cards()[:1]

    def end_ids(self, body):
        return [self.tokens.end_ids[0], *body.get("stop_token_ids", ())]

    def adapter(self, body):
        return None

    def check(self, body):
        super().check(body)
        if "prompt" in body and "logprobs" in body:
            raise Refused("returning log probs is not supported")


class Trtllm12(Trtllm016):
    """Completions give ids instead of text, and an adapter is a folder on the server."""

    def check(self, body):
        known = _TRTLLM | {"lora_request", *(["detokenize"] if "prompt" in body else [])}
        if unknown := body.keys() - known:
            raise Refused(f"Extra inputs are not permitted: {unknown}")
        if "prompt" in body and body.get("logprobs"):
            raise Refused("logprobs is not supported")

    def adapter(self, body):
        return body.get("lora_request", {}).get("lora_path")

    def add_ids(self, body, reply, prompt, ids):
        if body.get("detokenize") is False:
            kept = ids[:-1] if ids[-1] == self.tokens.end_ids[0] else ids
            reply["choices"][0] |= {"token_ids": kept, "text": ""}


@contextmanager
def serving(mock):
    """Yield the URL at which a mock answers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self._answer(lambda: {"data": mock.cards()} if self.path == "/v1/models" else None)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            mock.requests.append(body)
            self._answer(lambda: mock.complete(body))

        def _answer(self, make):
            given, mock.headers = self.headers["Authorization"], dict(self.headers)
            try:
                if mock.key and given != f"Bearer {mock.key}":
                    status, reply = 401, {"error": {"message": f"Incorrect key: {given}"}}
                else:
                    status, reply = (200, made) if (made := make()) else (404, {"detail": "None"})
            except Refused as refusal:
                status, reply = 400, {"object": "error", "message": str(refusal)}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 32

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
