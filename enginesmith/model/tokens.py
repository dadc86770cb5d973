"""A model's one tokenizer, and the ids that end an answer."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith.errors import InputError
from enginesmith.files import read_json

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_LOADING = threading.Lock()  # transformers imports its parts lazily, which is not thread-safe


@dataclass(frozen=True)
class Tokens:
    tokenizer: Any
    """A transformers tokenizer, or None for a model that has none."""
    end_ids: tuple[int, ...]
    """Every id that ends an answer, the tokenizer's own first."""
    pad_id: int
    bos_id: int | None
    adds_bos: bool
    """Whether plain text gets `bos_id` in front."""


def load_tokens(folder: Path) -> Tokens:
    """Read a model's folder, or a release's `tokenizer/`."""
    configs = [
        read_json(folder / name)
        for name in ("generation_config.json", "config.json")
        if (folder / name).exists()
    ]

    def declared(field: str) -> list[int]:
        values = [config.get(field) for config in configs]
        flat = [id_ for value in values for id_ in (value if isinstance(value, list) else [value])]
        return [id_ for id_ in flat if isinstance(id_, int) and id_ >= 0]

    with _LOADING:
        tokenizer = _load_tokenizer(folder)

    def ids(field: str) -> list[int]:
        own = getattr(tokenizer, field, None)
        return ([] if own is None else [own]) + declared(field)

    end_ids = tuple(dict.fromkeys(ids("eos_token_id")))
    bos_id = next(iter(ids("bos_token_id")), None)
    adds_bos = tokenizer is not None and tokenizer.encode("a")[:1] == [bos_id]
    return Tokens(tokenizer, end_ids, [*ids("pad_token_id"), *end_ids, 0][0], bos_id, adds_bos)


def _load_tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in VOCABULARY_FILES):
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(
            f"The model's tokenizer does not load: {error}. enginesmith never runs a "
            "repository's code; give the model an intact tokenizer.json."
        ) from error
