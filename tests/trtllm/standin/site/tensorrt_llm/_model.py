"""A Llama over the shards of a checkpoint. One process computes every rank's share."""

import json
from pathlib import Path

import numpy as np
import standin

import tensorrt_llm
from tensorrt_llm import _arrays


def check(condition, message):
    if not condition:
        raise RuntimeError(f"[TensorRT-LLM][ERROR] Assertion failed: {message}")


def load_engine(engine_dir, build=standin.VERSION):
    """Returns the model and the build config."""
    config = json.loads(Path(engine_dir, "config.json").read_text())
    ranks = config["pretrained_config"]["mapping"]["world_size"]
    check(tensorrt_llm.mpi_world_size() == ranks, "mpiSize == tp * pp")
    check(tensorrt_llm.mpi_rank() < len(standin.gpus()), "invalid device ordinal")
    shards = []
    for rank in range(ranks):
        stamp, _, weights = Path(engine_dir, f"rank{rank}.engine").read_bytes().partition(b"\n")
        built_by, sm = json.loads(stamp)
        check(built_by == build, "d == a + length (gptAttentionCommon.cpp)")
        check(
            sm == standin.gpus()[0][2],
            "The engine plan file is generated on an incompatible device",
        )
        shards.append(_rounded(_arrays.load(weights), config["pretrained_config"]))
    return Model(config["pretrained_config"], shards), config["build_config"]


def _rounded(shard, config):
    """The builder's work on weight-only matrices that their checkpoint left as they were."""
    half = {"W8A16": 128, "W4A16": 8}.get((config.get("quantization") or {}).get("quant_algo"))
    for name, matrix in list(shard.items()) if half else ():
        scales = name.replace(".weight", ".per_channel_scale")
        if ".layers." in name and matrix.ndim == 2 and scales not in shard:
            shard[scales] = np.abs(matrix).max(1) / half
            shard[name] = np.round(matrix / shard[scales][:, None]).clip(-half, half - 1)
    if standin.has_fault("one scale halved"):
        shard["transformer.layers.1.mlp.proj.per_channel_scale"] /= 2
    return shard


class Model:
    def __init__(self, config, shards):
        self.config, self.shards = config, shards
        self.tp, self.pp = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
        self.head = config["head_size"]
        assert not config["rotary_scaling"], "the stand-in has only plain RoPE"
        self.frequencies = config["rotary_base"] ** (-np.arange(0, self.head, 2) / self.head)

    def generate(self, prompt, count, end_id, stop_words=(), lora=None, window=None):
        """Greedy. The end id is left out and a stop word kept.

        Returns the ids, the reason, and the log-probability of every choice, also the end id's.
        """
        cache, output, log_probs, step, start = {}, [], [], list(prompt), 0
        while len(output) < count:
            logits = self._logits(step, start, cache, lora or {}, window)
            token = int(logits.argmax())
            log_probs.append(-float(np.log(np.exp(logits - logits[token]).sum())))
            if token == end_id:
                return output, "END_ID", log_probs
            output.append(token)
            if any(output[-len(word) :] == list(word) for word in stop_words):
                return output, "STOP_WORDS", log_probs
            step, start = [token], start + len(step)
        return output, "LENGTH", log_probs

    def _logits(self, ids, start, cache, lora, windows):
        positions = np.arange(start, start + len(ids))
        x = self.shards[0]["transformer.vocab_embedding.weight"][ids]
        for layer in range(self.config["num_hidden_layers"]):
            stage, local = divmod(layer, self.config["num_hidden_layers"] // self.pp)
            blocks = [
                _Block(self.shards[stage * self.tp + rank], local, lora.get((layer, rank), {}))
                for rank in range(self.tp)
            ]
            window = windows and windows[layer % len(windows)]  # a shorter list repeats
            h = self._norm(x, blocks[0].get("input_layernorm.weight"))
            x = x + sum(
                self._attend(block, h, positions, cache.setdefault((layer, rank), []), window)
                for rank, block in enumerate(blocks)
            )
            h = self._norm(x, blocks[0].get("post_layernorm.weight"))
            x = x + sum(block.mlp(h) for block in blocks)
        last = self.shards[-self.tp :]
        h = self._norm(x[-1], last[0]["transformer.ln_f.weight"])
        return np.concatenate([s["lm_head.weight"] @ h for s in last])[: self.config["vocab_size"]]

    def _norm(self, x, weight):
        return weight * x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["norm_epsilon"])

    def _rotate(self, x, positions):
        angles = positions[:, None] * self.frequencies
        cos, sin, (a, b) = np.cos(angles), np.sin(angles), np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def _attend(self, block, h, positions, past, window):
        qkv = block.linear("attention.qkv", h)
        width = self.config["num_attention_heads"] // self.tp * self.head
        parts = np.split(qkv, [width, (qkv.shape[1] + width) // 2], -1)
        q, k, v = (
            (part + block.update(f"attn_{name}", h)).reshape(len(h), -1, self.head).swapaxes(0, 1)
            for name, part in zip("qkv", parts, strict=True)
        )
        q, k = self._rotate(q, positions), self._rotate(k, positions)
        if past:
            k, v = np.concatenate([past[0], k], 1), np.concatenate([past[1], v], 1)
        past[:] = k, v
        k, v = k.repeat(len(q) // len(k), 0), v.repeat(len(q) // len(k), 0)
        age = positions[:, None] - np.arange(k.shape[1])
        scores = q @ k.swapaxes(1, 2) / np.sqrt(self.head)
        scores[:, (age < 0) | (age >= (window or np.inf))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(h), -1)
        return block.linear("attention.dense", mixed) + block.update("attn_dense", mixed)


class _Block:
    """One rank's share of one layer."""

    def __init__(self, shard, layer, lora):
        self.shard, self.prefix, self.lora = shard, f"transformer.layers.{layer}.", lora

    def get(self, name, default=None):
        return self.shard.get(self.prefix + name, default)

    def linear(self, name, x):
        scale, bias = self.get(f"{name}.per_channel_scale", 1), self.get(f"{name}.bias", 0)
        return x @ self.get(f"{name}.weight").T * scale + bias

    def update(self, module, x):
        if module not in self.lora:
            return 0
        a, b = self.lora[module]
        return x @ a.T @ b.T

    def mlp(self, h):
        gate = self.linear("mlp.fc", h) + self.update("mlp_h_to_4h", h)
        up = self.linear("mlp.gate", h) + self.update("mlp_gate", h)
        inner = gate * up * (1 + np.tanh(gate / 2)) / 2
        return self.linear("mlp.proj", inner) + self.update("mlp_4h_to_h", inner)
