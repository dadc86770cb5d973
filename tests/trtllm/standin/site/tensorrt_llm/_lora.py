"""The ways in which TensorRT-LLM splits an adapter: (layer, rank) -> module -> (A, B)."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import standin

from tensorrt_llm import _arrays
from tensorrt_llm._model import check

MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "down_proj": "mlp_4h_to_h",
    "up_proj": "mlp_gate",
}
BY_ID = ["attn_qkv", *MODULES.values()]
_SPLITS_INPUT = ("attn_dense", "mlp_4h_to_h")


def read_peft(folder, enabled):
    """Rows of layer, module, A and scaled B. Like upstream, it skips what the engine lacks."""
    alpha = json.loads(Path(folder, "adapter_config.json").read_text())["lora_alpha"]
    tensors = _arrays.load(Path(folder, "adapter_model.safetensors").read_bytes())
    rows = []
    for name, a in tensors.items():
        *_, layer, _, module, half, _ = name.split(".")
        if half == "lora_A" and MODULES[module] in enabled:
            b = tensors[name.replace("lora_A", "lora_B")] * alpha / len(a)
            rows.append((int(layer), MODULES[module], a, b))
    return rows


def pack(rows):
    flat = [np.concatenate([a.ravel(), b.ravel()]) for _, _, a, b in rows]
    width = max(map(len, flat))
    config = [(BY_ID.index(module), layer, len(a)) for layer, module, a, _ in rows]
    return np.stack([np.pad(row, (0, width - len(row))) for row in flat]), config


def _share(module, a, b, rank, tp):
    if module in _SPLITS_INPUT:
        return np.split(a, tp, 1)[rank], b
    return a, np.split(b, tp)[rank]


def split_by_shapes(rows, tp):
    """As the Python runtime of 0.16 does."""
    shares = defaultdict(dict)
    for layer, module, a, b in rows:
        for rank in range(tp):
            shares[layer, rank][module] = _share(module, a, b, rank, tp)
    return shares


def read_from_start(rows, tp):
    """As the Python runtime of 1.2 does: every rank reads its shapes from the whole matrices."""
    shares = defaultdict(dict)
    for layer, module, a, b in rows:
        for rank in range(tp):
            shares[layer, rank][module] = tuple(
                whole.ravel()[: share.size].reshape(share.shape)
                for whole, share in zip((a, b), _share(module, a, b, rank, tp), strict=True)
            )
    return shares


def split_by_table(weights, config, model, lora_config):
    """As the C++ runtime does: by sizes from the model's config, two of which 0.16 gets wrong."""
    tp, hidden, inner = model.tp, model.config["hidden_size"], model.config["intermediate_size"]
    q, kv = (model.config[f"num_{kind}_heads"] * model.head for kind in ("attention", "key_value"))
    local_kv = max(kv // tp, model.head)
    sizes = {  # the table's inputs and outputs, then those that one rank's kernel reads
        "attn_q": (hidden, hidden if standin.IS_OLD else q, hidden, q // tp),
        "attn_k": (hidden, hidden if standin.IS_OLD else kv, hidden, local_kv),
        "attn_v": (hidden, hidden if standin.IS_OLD else kv, hidden, local_kv),
        "attn_dense": (hidden, hidden, q // tp, hidden),
        "mlp_h_to_4h": (hidden, inner, hidden, inner // tp),
        "mlp_gate": (hidden, inner, hidden, inner // tp),
        "mlp_4h_to_h": (inner // tp if standin.IS_OLD else inner, hidden, inner // tp, hidden),
    }
    shares = defaultdict(dict)
    for row, (module_id, layer, r) in zip(weights, config, strict=True):
        module = BY_ID[module_id]
        inputs, outputs, read_in, read_out = sizes[module]
        check(
            module in lora_config["lora_target_modules"],
            f"lora module {module} not enabled for this model",
        )
        check(r * (inputs + outputs) <= len(row), f"lora_weights has to few values for {module}")
        check(r <= lora_config["max_lora_rank"], f"Invalid low_rank ({r})")
        a, b, _ = np.split(row, [r * inputs, r * (inputs + outputs)])
        for rank in range(tp):
            a_share, b_share = _share(module, a.reshape(r, -1), b.reshape(-1, r), rank, tp)
            page = np.concatenate([a_share.ravel(), b_share.ravel(), np.zeros_like(row)])
            shares[layer, rank][module] = (
                page[: r * read_in].reshape(r, read_in),
                page[a_share.size :][: read_out * r].reshape(read_out, r),
            )
    return shares
