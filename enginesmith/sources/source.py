"""A source pinned to exact content, in a form that any worker can be handed."""

import json
import re
from collections import defaultdict
from typing import Any

from enginesmith.hashing import key_of
from enginesmith.model.families import PROJECTIONS
from enginesmith.model.sizes import MAX_LAYERS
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
    """A digest of what a config means, the same however the file was saved."""
    content = {name: value for name, value in config.items() if name not in _NOT_CONTENT}
    for name in _UNORDERED:
        if isinstance(content.get(name), list):  # PEFT writes them from a set
            content[name] = sorted(content[name], key=str)
    for name in ("rank_pattern", "alpha_pattern"):
        if isinstance(patterns := content.get(name), dict) and _order_matters(patterns):
            content[name] = list(patterns.items())
    return key_of(json.dumps(content, sort_keys=True))


def _order_matters(patterns: dict[str, Any]) -> bool:
    """Whether patterns with different values match one module. PEFT then takes the first."""
    by_value = defaultdict(list)
    for pattern, value in patterns.items():
        by_value[str(value)].append(f"(?:{pattern})")
    if len(by_value) < 2:
        return False
    try:
        endings = [re.compile(rf"(?:.*\.)?(?:{'|'.join(each)})$") for each in by_value.values()]
    except (re.error, OverflowError, RecursionError):
        return True
    paths = [f"model.layers.{n}.{name}" for n in range(MAX_LAYERS) for name in PROJECTIONS]
    paths += ["model.embed_tokens", "lm_head"]
    return any(sum(bool(ending.match(path)) for ending in endings) > 1 for path in paths)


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
    warnings: tuple[str, ...] = ()
    """About files beside the weights that are left out."""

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
