"""Which of a source's files are needed, and what for."""

import re
from collections.abc import Callable, Collection
from typing import Any

from enginesmith.errors import InputError
from enginesmith.model.weights import ADAPTER_FILES, MODEL_FILES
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
        else "Give the folder that `save_pretrained` wrote, or set `subfolder`."
    )
    raise InputError(f"The {reference.kind} {reference} has no {CONFIG[reference.kind]}. {hint}")


def weight_files(
    reference: Reference, names: Collection[str], read_json: Callable[[str], dict[str, Any]]
) -> tuple[list[str], str | None]:
    """The weight files and their index, chosen in the order that transformers does."""
    first = next((name for name in _WEIGHTS[reference.kind] if name in names), None)
    if first is None:
        raise InputError(
            f"The {reference.kind} {reference} has no weights: expected one of "
            f"{', '.join(_WEIGHTS[reference.kind])}. Save them as safetensors or PyTorch .bin."
        )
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
