"""How much room for adapters an engine gets."""

from collections.abc import Mapping
from typing import Any

from enginesmith.engine.info import LoraCapacity
from enginesmith.mistakes import mistake
from enginesmith.toolchains.flags.meaning import checked_value
from enginesmith.toolchains.flags.table import EVERY_FLAG

_QKV = {"attn_q", "attn_k", "attn_v"}
_CROSS_QKV = {f"cross_{module}" for module in _QKV}


def fit_lora(flags: Mapping[str, Any], needed: LoraCapacity | None) -> LoraCapacity | None:
    """What the adapters need, or more where the flags reserve it. None: an engine without LoRA."""
    plugin, listed, rank = (
        checked_value(name, flags[name], EVERY_FLAG[name]) if name in flags else None
        for name in ("lora_plugin", "lora_target_modules", "max_lora_rank")
    )
    if plugin == "disable":
        if needed:
            mistake(
                "build: lora_plugin is disable, so the engine could not run the recipe's "
                "adapters. Remove lora_plugin, or give the adapters `merge: true`."
            )
        return None
    modules = set(listed or (needed.modules if needed else ()))
    if not modules:
        if plugin:
            mistake(
                "build: lora_plugin is on, but nothing says which modules it serves. Add "
                "`adapters`, reserve room with lora_target_modules, or remove lora_plugin."
            )
        return None
    for trio in (_QKV, _CROSS_QKV):
        if modules & trio:
            modules |= trio  # the builder never enables one of these without the others
    rank = rank or (needed.max_rank if needed else EVERY_FLAG["max_lora_rank"].default)
    if needed:
        _check_room(needed, modules, rank)
    return LoraCapacity(modules=tuple(sorted(modules)), max_rank=rank)


def _check_room(needed: LoraCapacity, modules: set[str], rank: int) -> None:
    if missing := sorted(set(needed.modules) - modules):
        fused = "attn_qkv" in modules and _QKV.intersection(missing)
        mistake(
            f"build: lora_target_modules lacks {', '.join(missing)}, which the adapters use. "
            + ("attn_qkv is one fused module and cannot take separate ones. " if fused else "")
            + "Add them, or remove lora_target_modules to have it derived."
        )
    if rank < needed.max_rank:
        mistake(
            f"build: max_lora_rank is {rank}, but an adapter has rank {needed.max_rank}. "
            "Raise it, or remove it to have it derived."
        )
