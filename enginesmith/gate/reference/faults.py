"""Builds a suspected fault into the reference model, for the length of a `with` block."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from enginesmith.gate.reference.kv_cache import QuantizedCache
from enginesmith.gate.reference.layers import LayeredModel
from enginesmith.gate.reference.scores import Fault

_DEFAULT_ROPE_BASE = 10000.0
_BLOCK_NAMES = {
    "attention": ("self_attn", "attn", "self_attention", "attention"),
    "mlp": ("mlp", "block_sparse_moe", "feed_forward"),
}
# Gemma normalizes what a block adds, which would undo any change of the block's own scale.
_BLOCK_NORMS = {"attention": ("post_attention_layernorm",), "mlp": ("post_feedforward_layernorm",)}
_SPLIT_BY_INPUT = ("o_proj", "down_proj")
_MISREAD_BY = {
    "0.16": ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj"),
    "0.16 attention": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "0.16 down_proj": ("down_proj",),
}


def setting_faults(config: Any) -> list[Fault]:
    """Return a fault for each setting that a model with this config has to lose."""
    rope = getattr(config, "rope_parameters", None) or {}
    scaled = rope.get("rope_type", "default") != "default"
    own_base = rope.get("rope_theta") not in (None, _DEFAULT_ROPE_BASE)
    possible = {
        Fault(rope="scaling"): scaled,
        Fault(rope="scaling and base" if scaled else "base"): own_base,
        Fault(window_lost=True): getattr(config, "sliding_window", None),
    }
    return [fault for fault, applies in possible.items() if applies]


def parts_of(adapter: str, layer: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that end a layer's blocks, its queries, and an adapter's additions."""
    names = _BLOCK_NORMS if hasattr(layer, "post_feedforward_layernorm") else _BLOCK_NAMES
    children = dict(layer.named_children())
    parts = {block: children[name] for block in names for name in names[block] if name in children}
    attention = next(
        (children[name] for name in _BLOCK_NAMES["attention"] if name in children), None
    )
    if query := getattr(attention, "q_norm", None) or getattr(attention, "q_proj", None):
        parts["query"] = query
    return parts | {
        path.rpartition(".")[2]: module.get_submodule(f"lora_B.{adapter}")
        for path, module in layer.named_modules()
        if adapter in getattr(module, "lora_B", ())
    }


@contextmanager
def injected(
    fault: Fault, layered: LayeredModel, number: int | None, adapted: Mapping[str, Any], name: str
) -> Iterator[None]:
    """Build a fault into the layer of that number or, with None, into the parts around them.

    `adapted` holds PEFT's layers there, and `name` is the adapter that the fault is in.
    """
    model = layered.model
    with ExitStack() as undo:

        def change(owner: Any, attribute: str, value: Any) -> None:
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)

        if fault.rope and number is None:
            for owner in [module for module in model.modules() if hasattr(module, "rotary_emb")]:
                change(owner, "rotary_emb", _plain_rope(owner.rotary_emb, fault).to(layered.device))
        if fault.window_lost:
            change(model.config, "sliding_window", 1 << 30)
        if fault.kv_cache:
            undo.enter_context(QuantizedCache(fault))
        if fault.swapped_mlp is not None and fault.swapped_mlp == number:
            mlp = getattr(layered.layers[number], "mlp", None)
            if mlp and (gate := getattr(mlp, "gate_proj", None)):
                change(mlp, "gate_proj", mlp.up_proj)
                change(mlp, "up_proj", gate)
        if fault.block and fault.block[0] == number:
            block = parts_of(name, layered.layers[number])[fault.block[1]]
            undo.enter_context(block.register_forward_hook(partial(_scaled, fault.block_scale)))
        for path, layer in adapted.items() if fault != fault.felt_by(None) else ():
            if name not in getattr(layer, "lora_A", ()):
                continue
            a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
            module = path.rpartition(".")[2]
            lost = module == fault.lost_module or (
                number is not None and number == fault.lost_layer
            )
            scaled = b.data * (0 if lost else fault.scale * layer.scaling[name])
            if fault.packed and torch.equal(b.data.bfloat16().float(), b.data):
                scaled = scaled.bfloat16().float()
            new_a, new_b = _sliced(fault, module, a.data, scaled, model.config)
            change(a, "data", new_a)
            change(b, "data", new_b)
            change(layer, "scaling", layer.scaling | {name: 1.0})
        yield


def _scaled(factor: float, _module: Any, _inputs: Any, output: Any) -> Any:
    return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor


def _plain_rope(rotary: Any, fault: Fault) -> Any:
    config = copy.deepcopy(rotary.config)
    base = config.rope_parameters["rope_theta"] if fault.rope == "scaling" else _DEFAULT_ROPE_BASE
    config.rope_parameters = config.rope_parameters | {"rope_type": "default", "rope_theta": base}
    return type(rotary)(config)


def _sliced(fault: Fault, module: str, a: Tensor, b: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """Return the whole matrices that add up to what the ranks compute with their wrong slices."""
    tp = fault.tp_size
    if fault.slicing == "rank 0":
        if module in _SPLIT_BY_INPUT:
            return a.chunk(tp, dim=1)[0].repeat(1, tp)[:, : a.shape[1]], b
        parts = min(tp, config.num_key_value_heads) if module in ("k_proj", "v_proj") else tp
        return a, b.chunk(parts)[0].repeat(parts, 1)[: len(b)]
    if module in _MISREAD_BY.get(fault.slicing or "", ()):
        return _as_read_by_0_16(module, a, b, config.hidden_size, tp)
    return a, b


def _as_read_by_0_16(
    module: str, a: Tensor, b: Tensor, hidden: int, tp: int
) -> tuple[Tensor, Tensor]:
    """TensorRT-LLM 0.16's C++ runtime cuts the flat row by sizes from a table that is wrong.

    The table has every attention module as hidden x hidden, and down_proj's input already divided
    by TP. A rank's pieces go back to back in a page, which the kernel reads with the true sizes.
    """
    (rank, inputs), outputs = a.shape, len(b)
    assumed = inputs // tp if module == "down_proj" else hidden
    row = _first(torch.cat([a.flatten(), b.flatten()]), rank * (assumed + hidden))
    read_a, read_b = row[: rank * assumed].view(rank, -1), row[rank * assumed :].view(-1, rank)
    if module not in _SPLIT_BY_INPUT:
        share = -(-outputs // tp)
        pieces = [_first(piece.flatten(), share * rank) for piece in read_b.tensor_split(tp)]
        return read_a, torch.cat(pieces).view(-1, rank)[:outputs]
    width = assumed // tp
    pages = [
        torch.cat(
            [read_a[:, position * width : (position + 1) * width].flatten(), read_b.flatten()]
        )
        for position in range(tp)
    ]
    seen = [_first(page, rank * (inputs // tp)).view(rank, -1) for page in pages]
    return torch.cat(seen, dim=1), read_b


def _first(values: Tensor, count: int) -> Tensor:
    return functional.pad(values, (0, count - len(values)))
