"""Lays out separate folders like a fetched release, without copying them."""

from collections.abc import Mapping
from pathlib import Path

from enginesmith.engine.runtime import Bundle
from enginesmith.sources.selection import TOKENIZER_FILES


def assemble_bundle(
    root: Path,
    *,
    model: Mapping[str, Path],
    tokenizer: Path,
    adapters: Mapping[str, Path],
) -> Bundle:
    """`model` has an engine's folder, or those that stand for one, by their names in a release.

    `tokenizer` may be a whole model's folder: its weights are left out.
    """
    (root / "tokenizer").mkdir(parents=True)
    links = dict(model) | {f"adapters/{name}": folder for name, folder in adapters.items()}
    links |= {f"tokenizer/{n}": tokenizer / n for n in TOKENIZER_FILES if (tokenizer / n).exists()}
    return link_folders(root, links)


def link_folders(root: Path, links: Mapping[str, Path]) -> Bundle:
    """Link each folder or file under its name in a release."""
    for name, target in links.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).symlink_to(target.absolute())
    return Bundle(root)
