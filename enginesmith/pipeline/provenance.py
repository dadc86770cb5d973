"""Says what a release was built from, and whether some given files are that."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def describe_source(provenance: Mapping[str, Any]) -> str:
    """Return one line for a manifest's entry of a model or an adapter."""
    revision = f" at {provenance['revision']}" if provenance.get("revision") else ""
    return f"{provenance['location']}{revision}, key {provenance['key'][:12]}"


def other_weights(provenance: Mapping[str, Any], folder: Path) -> str | None:
    """Say how a folder's weights differ from a manifest's entry, if one of the same name does."""
    for name, expected in provenance.get("sha256", {}).items():
        if expected and (folder / name).is_file():
            with (folder / name).open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            if found != expected:
                return (
                    f"Its {name} has SHA-256 {found[:12]}. The manifest has {expected[:12]}, from "
                    f"{describe_source(provenance)}."
                )
    return None
