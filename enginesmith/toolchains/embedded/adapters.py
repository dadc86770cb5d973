"""Checks the packed LoRA arrays and cuts them into each rank's share."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginesmith.errors import InputError
from enginesmith.lora.modules import BY_ID, BY_NAME
from enginesmith.toolchains.embedded.config import EngineConfig, Shape


@dataclass(frozen=True)
class Piece:
    layer: int
    """Counted from the first layer of the rank's pipeline stage."""
    module: str
    a: NDArray[np.float32]
    b: NDArray[np.float32]


def module_sizes(shape: Shape) -> dict[str, tuple[int, int]]:
    """Inputs and outputs, before any split."""
    hidden, inner = shape.hidden_size, shape.intermediate_size
    q, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    return {
        "attn_q": (hidden, q),
        "attn_k": (hidden, kv),
        "attn_v": (hidden, kv),
        "attn_dense": (q, hidden),
        "mlp_h_to_4h": (hidden, inner),
        "mlp_gate": (hidden, inner),
        "mlp_4h_to_h": (inner, hidden),
    }


def checked_arrays(
    weights: NDArray[Any], config: NDArray[Any], engine: EngineConfig
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The weights as float32 [rows, width] and the config as [rows, 3], if the engine has room."""
    if engine.built_for and not engine.lora:
        raise InputError("This engine was built without LoRA. Add the adapter to its recipe.")
    weights, config = (x[0] if x.ndim == 3 and len(x) == 1 else x for x in (weights, config))
    matched = weights.ndim == config.ndim == 2 and len(weights) == len(config) > 0
    if not matched or config.shape[1] not in (3, 4) or config.dtype.kind not in "iu":
        raise InputError(
            f"LoRA weights of shape {list(weights.shape)} and a {config.dtype} config of shape "
            f"{list(config.shape)} do not fit. Expected [rows, width] and integers [rows, 3]."
        )
    if config[:, 3:].any():
        raise InputError("The torch toolchain does not run DoRA adapters. Merge the adapter.")
    rows = config[:, :3].astype(np.int64)
    if len({(module, layer) for module, layer, _ in rows.tolist()}) < len(rows):
        raise InputError("The LoRA config names one layer's module twice. Convert it again.")
    for module_id, layer, rank in rows.tolist():
        _check_row(module_id, layer, rank, weights.shape[1], engine)
    wide = _widen(weights, engine.shape.dtype)
    if not np.isfinite(wide).all():
        raise InputError("The LoRA weights hold non-finite values. Convert or train them again.")
    return wide, rows


def _check_row(module_id: int, layer: int, rank: int, width: int, engine: EngineConfig) -> None:
    module = BY_ID[module_id].name if module_id in BY_ID else f"id {module_id}"
    enabled = [m for m in BY_NAME if not engine.lora or m in engine.lora.modules]
    if module not in enabled:
        raise InputError(
            f"The adapter uses the module {module}, but the engine has only {', '.join(enabled)}. "
            "Build it with that module in lora_target_modules."
        )
    if engine.lora and rank > engine.lora.max_rank:
        raise InputError(
            f"The adapter has rank {rank}, but the engine's max_lora_rank is "
            f"{engine.lora.max_rank}. Build it with a larger one."
        )
    needed = rank * sum(module_sizes(engine.shape)[module])
    if not 0 <= layer < engine.shape.layers or not 0 < needed <= width:
        raise InputError(
            f"The adapter does not fit this model of {engine.shape.layers} layers: {module} of "
            f"layer {layer} at rank {rank} needs {needed} values, and a row has {width}. "
            "Convert it for this model."
        )


def _widen(weights: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    # NumPy has no bfloat16, so it arrives as two-byte items of some other type.
    opaque = weights.dtype.itemsize == 2 and weights.dtype.kind in "Vu"
    found = "bfloat16" if opaque else weights.dtype.name
    if found != dtype:
        raise InputError(
            f"The LoRA weights are {found}, but the engine is {dtype}. Convert them to {dtype}."
        )
    if opaque:
        return (np.ascontiguousarray(weights).view(np.uint16).astype(np.uint32) << 16).view("f4")
    return weights.astype(np.float32)


def split_for_rank(
    weights: NDArray[np.float32], config: NDArray[np.int64], shape: Shape, rank: int
) -> list[Piece]:
    """Cut each module as the checkpoint cuts its weight, and keep the rank's own layers."""
    stage, position = divmod(rank, shape.tp_size)
    sizes, pieces = module_sizes(shape), []
    for row, (module_id, layer, lora_rank) in zip(weights, config.tolist(), strict=True):
        if layer // shape.rank_layers != stage:
            continue
        module = BY_ID[module_id].name
        inputs, outputs = sizes[module]
        a, b, _ = np.split(row, [lora_rank * inputs, lora_rank * (inputs + outputs)])
        whole = Piece(
            layer % shape.rank_layers, module, a.reshape(-1, inputs), b.reshape(outputs, -1)
        )
        if BY_NAME[module].splits_input:
            pieces.append(replace(whole, a=np.hsplit(whole.a, shape.tp_size)[position]))
        else:
            # With fewer KV heads than ranks, neighbouring ranks hold the same head.
            is_kv = module in ("attn_k", "attn_v")
            parts = min(shape.kv_heads, shape.tp_size) if is_kv else shape.tp_size
            part = position * parts // shape.tp_size
            pieces.append(replace(whole, b=np.vsplit(whole.b, parts)[part]))
    return pieces
