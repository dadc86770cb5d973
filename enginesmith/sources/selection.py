"""Which of a source's files are needed, and what for."""

import re
from collections.abc import Callable, Collection
from typing import Any

from enginesmith.errors import InputError
from enginesmith.model.names import other_format
from enginesmith.model.weights import ADAPTER_FILES, MODEL_FILES, START_UNQUANTIZED, no_weights
from enginesmith.sources.locations import Reference

CONFIG = {"model": "config.json", "adapter": "adapter_config.json"}
_WEIGHTS = {"model": MODEL_FILES, "adapter": ADAPTER_FILES}
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_LICENSE = re.compile(r"(.*[-_ ])?(licen[cs]e|notice|copying|use[-_]policy)[^/]*", re.IGNORECASE)


def is_license(name: str) -> bool:
    return bool(_LICENSE.fullmatch(name)) and not name.endswith((".py", ".bin", ".safetensors"))


def check_config(reference: Reference, names: Collection[str]) -> None:
    if CONFIG[reference.kind] in names:
        return
    other = "adapter" if reference.kind == "model" else "model"
    hint = (
        f"It holds {CONFIG[other]}, so it is {'an' if other == 'adapter' else 'a'} {other}."
        if CONFIG[other] in names
        else other_format(names).strip()
        or "Give the folder that `save_pretrained` wrote, or set `subfolder`."
    )
    raise InputError(f"The {reference.kind} {reference} has no {CONFIG[reference.kind]}. {hint}")


def check_unquantized(
    reference: Reference, names: Collection[str], read_json: Callable[[str], dict[str, Any]]
) -> None:
    """Refuse a ModelOpt export before it is downloaded. In a folder, the weights tell."""
    if reference.scheme == "folder" or "hf_quant_config.json" not in names:
        return
    settings = read_json("hf_quant_config.json").get("quantization")
    if isinstance(settings, dict) and (algorithm := settings.get("quant_algo")):
        raise InputError(
            f"The weights of {reference} are already quantized ({algorithm}, says its "
            f"hf_quant_config.json), {START_UNQUANTIZED}"
        )


def weight_files(
    reference: Reference, names: Collection[str], read_json: Callable[[str], dict[str, Any]]
) -> tuple[list[str], str | None]:
    """The weight files and their index, chosen in the order that transformers does."""
    first = next((name for name in _WEIGHTS[reference.kind] if name in names), None)
    if first is None:
        raise no_weights(f"The {reference.kind} {reference}", _WEIGHTS[reference.kind], names)
    if not first.endswith(".json"):
        return [first], None
    placed = read_json(first).get("weight_map")
    if not (isinstance(placed, dict) and placed and all(type(v) is str for v in placed.values())):
        raise InputError(f"{reference}/{first} has no valid weight_map. Download it again.")
    shards = sorted(set(placed.values()))
    if missing := [name for name in shards if name not in names]:
        raise InputError(
            f"{reference}/{first} lists {missing[0]}, which is not in that folder. "
            "Copy or download the whole model again."
        )
    return shards, first
