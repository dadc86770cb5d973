"""Lays out separate folders like a fetched release, without copying them."""

from collections.abc import Mapping
from pathlib import Path

from enginesmith.engine.runtime import Bundle
from enginesmith.sources.selection import TOKENIZER_FILES


def assemble_bundle(
    root: Path,
    *,
    engine: Path,
    tokenizer: Path,
    adapters: Mapping[str, Path],
    draft: Path | None = None,
) -> Bundle:
    """`tokenizer` may be a whole model's folder: its weights are left out."""
    (root / "tokenizer").mkdir(parents=True)
    links = {"engine": engine, **({"draft": draft} if draft else {})}
    links |= {f"adapters/{name}": folder for name, folder in adapters.items()}
    links |= {f"tokenizer/{n}": tokenizer / n for n in TOKENIZER_FILES if (tokenizer / n).exists()}
    for name, target in links.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).symlink_to(target.absolute())
    return Bundle(root)
