"""Compares the flags as given with the rest of the recipe, and with what is really built."""

from collections.abc import Iterator, Mapping
from typing import Any

from enginesmith.mistakes import mistake
from enginesmith.toolchains.flags.table import RENAMED, STATED_ELSEWHERE
from enginesmith.toolchains.interface import EngineRequest
from enginesmith.values import DTYPE_BYTES

TYPED_PLUGINS = ("gpt_attention_plugin", "gemm_plugin", "lora_plugin")
"""The plugins whose dtype must be the engine's."""

_WHY_CHANGED = {
    "lora_target_modules": "the builder needs these modules together",
    "max_lora_rank": "the engine takes no adapters",
}


def check_agreement(flags: Mapping[str, Any], request: EngineRequest) -> list[str]:
    """Refuse a flag that contradicts the rest of the recipe. Returns notes on those that agree."""
    method = request.quantization.method if request.quantization else ""
    recipe = {
        "tp_size": request.tp_size,
        "pp_size": request.pp_size,
        "world_size": request.tp_size * request.pp_size,
        "auto_parallel": 1,
        "dtype": request.dtype,
        "weight_only_precision": method.removesuffix("_weight_only"),
        "use_weight_only": method.startswith("int"),
        "lora_dir": flags.get("lora_dir") if request.lora else None,
    }
    notes = []
    for name, value in flags.items():
        if name not in STATED_ELSEWHERE:
            continue
        if value == recipe[name] or (name, value) == ("dtype", "auto"):
            source = "`adapters` supplies them" if name == "lora_dir" else "the recipe says so too"
            notes.append(f"build: {name} is left out: {source}.")
        else:
            said = name if value is True else f"{name} {value!s:.80}"
            mistake(f"build: {said} is not what the recipe says: {STATED_ELSEWHERE[name]}.")
    return notes


def plugin_dtype(flags: Mapping[str, Any]) -> str | None:
    """The one dtype that the flags name, if there is one: their script converted to it."""
    named = {
        str(value).lower()
        for name, value in flags.items()
        if RENAMED.get(name, name) in (*TYPED_PLUGINS, "dtype")
    }.intersection(DTYPE_BYTES)
    return named.pop() if len(named) == 1 else None


def note_changes(
    given: Mapping[str, Any], built: Mapping[str, Any], dtype: str, reasons: Mapping[str, str]
) -> Iterator[str]:
    """A note on each flag that the engine does not get as it was given."""
    for name, value in given.items():
        result = built.get(name)
        if result == (dtype if value == "auto" else value):
            continue
        outcome = "is left out" if result is None else f"becomes {_shown(result)}"
        reason = reasons.get(name) or _WHY_CHANGED.get(name)
        yield f"build: {name} {_shown(value)} {outcome}{f': {reason}' if reason else ''}."


def _shown(value: Any) -> str:
    return " ".join(value) if isinstance(value, list) else str(value)
