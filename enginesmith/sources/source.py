"""A source pinned to exact content, in a form that any worker can be handed."""

import json
from typing import Any

from enginesmith.hashing import key_of
from enginesmith.sources.locations import Reference
from enginesmith.sources.origin import Entry
from enginesmith.values import Value

# They say where a config came from or what wrote it, and change nothing that it computes.
_NOT_CONTENT = {
    "_name_or_path",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "transformers_version",
}
_UNORDERED = ("target_modules", "exclude_modules")


def config_digest(config: dict[str, Any]) -> str:
    """The same however the file was saved."""
    content = {name: value for name, value in config.items() if name not in _NOT_CONTENT}
    for name in _UNORDERED:
        if isinstance(content.get(name), list):  # PEFT writes them from a set
            content[name] = sorted(content[name], key=str)
    return key_of(json.dumps(content, sort_keys=True))


class Source(Value):
    reference: Reference
    license: str | None = None
    """As the Hub lists it."""
    paths: dict[str, str]
    """The files needed: by their own name, their path from the source's root."""
    files: dict[str, Entry]
    """By that path."""
    weights: tuple[str, ...] = ()
    config_digest: str = ""

    def entry(self, name: str) -> Entry:
        return self.files[self.paths[name]]

    @property
    def provisional(self) -> bool:
        """Some weights have not been hashed yet, so the key is a placeholder."""
        return any(self.entry(name).sha256 is None for name in self.weights)

    @property
    def content(self) -> dict[str, str]:
        hashes = {name: self.entry(name).sha256 or self.entry(name).stamp for name in self.weights}
        return {"config": self.config_digest, "weights": key_of(hashes)}

    @property
    def key(self) -> str:
        return key_of({"format_version": 1, **self.content})

    @property
    def provenance(self) -> dict[str, Any]:
        return {
            "location": str(self.reference),
            "revision": self.reference.revision,
            "license": self.license,
            "key": self.key,
            "sha256": {name: self.entry(name).sha256 for name in self.weights},
        }
