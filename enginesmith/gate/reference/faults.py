"""Builds a suspected fault into the reference model, for the length of a `with` block."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import functional

from enginesmith.gate.reference.scores import Fault

DEFAULT_ROPE_BASE = 10000.0

_SPLIT_BY_INPUT = ("o_proj", "down_proj")
_MISREAD_BY = {
    "0.16": ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj"),
    "0.16 attention": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "0.16 down_proj": ("down_proj",),
}


def adapted_layers(model: Any, adapter: str) -> Iterator[tuple[int, str, Any]]:
    """The layer number, module name and PEFT layer of everything that an adapter changes."""
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer) and adapter in layer.lora_A:
            number = re.search(r"\.(\d+)\.", path)
            yield int(number[1]) if number else -1, path.rpartition(".")[2], layer


@contextmanager
def injected(fault: Fault, model: Any, adapter: str | None) -> Iterator[None]:
    with ExitStack() as undo:

        def change(owner: Any, attribute: str, value: Any) -> None:
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)

        if fault.rope:
            for owner in [module for module in model.modules() if hasattr(module, "rotary_emb")]:
                change(owner, "rotary_emb", _plain_rope(owner.rotary_emb, fault))
        if fault.window_lost:
            change(model.config, "sliding_window", 1 << 30)
        if adapter is not None and fault != fault.without_adapter():
            for number, module, layer in adapted_layers(model, adapter):
                a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
                lost = module == fault.lost_module or number == fault.lost_layer
                scale = 0 if lost else fault.scale * layer.scaling[adapter]
                scaled = b.data * scale
                if fault.packed and torch.equal(b.data.bfloat16().float(), b.data):
                    scaled = scaled.bfloat16().float()
                new_a, new_b = _sliced(fault, module, a.data, scaled, model.config)
                change(a, "data", new_a)
                change(b, "data", new_b)
                change(layer, "scaling", layer.scaling | {adapter: 1.0})
        yield


def _plain_rope(rotary: Any, fault: Fault) -> Any:
    config = copy.deepcopy(rotary.config)
    base = config.rope_parameters["rope_theta"] if fault.rope == "scaling" else DEFAULT_ROPE_BASE
    config.rope_parameters = config.rope_parameters | {"rope_type": "default", "rope_theta": base}
    return type(rotary)(config)


def _sliced(fault: Fault, module: str, a: Tensor, b: Tensor, config: Any) -> tuple[Tensor, Tensor]:
    """The whole matrices that add up to what the ranks compute with their wrong slices."""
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
