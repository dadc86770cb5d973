"""Warnings about files beside the weights that would change a model's answers, but are not used."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from enginesmith.files import read_json, read_text
from enginesmith.model.tokens import VOCABULARY_FILES
from enginesmith.sources.locations import Reference

ADAPTER_TOKENIZER_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
"""Taken with an adapter only to be compared with the model's."""

_OTHER_VOCABULARY = re.compile(r"tekken.*\.json|tokenizer\.model\..+|.*tiktoken.*|.*piece.*\.model")
_TRAINED_APART = re.compile(
    r"(non_lora_trainables|trainable_params|new_embeddings|medusa_lm_head)\.(bin|pt|safetensors)"
)


def unused_file_warnings(reference: Reference, names: Collection[str]) -> list[str]:
    """What the names of a source's files show to be left out."""
    warnings = [
        f"{reference} holds {name}, with trained weights that neither transformers nor PEFT "
        "loads. It is left out. To use them, put them into the model and save that."
        for name in sorted(filter(_TRAINED_APART.fullmatch, names))
    ]
    if reference.kind == "adapter":
        return warnings
    if "adapter_config.json" in names:
        warnings.append(
            f"{reference} also holds an adapter, which transformers would apply. It is left out. "
            "If the weights do not have it merged in yet, give the same source as an adapter too."
        )
    if "model.safetensors" in names and "model.safetensors.index.json" in names:
        warnings.append(
            f"{reference} holds two saves. As in transformers, model.safetensors is used and the "
            "shards are left out. If the shards are newer, delete model.safetensors."
        )
    unread = sorted(filter(_OTHER_VOCABULARY.fullmatch, names))
    if unread and not any(name in names for name in VOCABULARY_FILES):
        warnings.append(
            f"{reference} has its tokenizer only as {unread[0]}, from which transformers alone "
            "does not get the start token, the end token or the chat template. It is left out. "
            "Add the tokenizer.json and tokenizer_config.json of the model's transformers release."
        )
    return warnings


def missing_tokenizer_warnings(model: Path) -> list[str]:
    """One warning if the model in this folder has no tokenizer; else none."""
    if any((model / name).exists() for name in VOCABULARY_FILES):
        return []
    return [
        f"The model has no tokenizer (none of {', '.join(VOCABULARY_FILES)}), so it is validated "
        "and served with token ids alone. For text, copy in the tokenizer files of its base model."
    ]


def adapter_tokenizer_warnings(adapter: Path, model: Path) -> list[str]:
    """How the tokenizer that was saved with an adapter differs from the model's, which is used."""
    own, base = _tokenizer_settings(adapter), _tokenizer_settings(model)
    differences = [
        f"another {what}" + ("" if what == "chat template" else f" ({', '.join(sorted(new)[:3])})")
        for what in own
        if (new := own[what] - base[what])
    ]
    if not differences or not any(base.values()):
        return []
    return [
        f"The adapter was saved with {' and '.join(differences)}. A release has one tokenizer, "
        "the model's, so the adapter may get other prompts than it was trained on, or not stop. "
        "To use the adapter's tokenizer, copy its files over the model's."
    ]


def _tokenizer_settings(folder: Path) -> dict[str, set[str]]:
    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read("special_tokens_map.json") | read("tokenizer_config.json")
    template = folder / "chat_template.jinja"
    end_ids = [read(name).get("eos_token_id") for name in ("generation_config.json", "config.json")]
    return {
        "end token": _texts(config.get("eos_token")),
        "end token id": _texts(end_ids),
        "start token": _texts(config.get("bos_token")),
        "chat template": _texts(
            read_text(template) if template.exists() else config.get("chat_template")
        ),
    }


def _texts(value: Any) -> set[str]:
    """A setting's values, whether it is saved bare, as an object or as a list of either."""
    if isinstance(value, list):
        return {text for item in value for text in _texts(item)}
    if isinstance(value, dict):
        value = value.get("content") or value.get("template")
    return set() if value is None else {str(value).strip()}
