"""What the gate is asked to judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from enginesmith.engine.runtime import Bundle, Runtime
from enginesmith.gate.settings import GateSettings
from enginesmith.model.tokens import Tokens, load_tokens


@dataclass(frozen=True, kw_only=True)
class GateJob:
    """An engine, the runtimes to try it in, and the originals that it must answer like."""

    bundle: Bundle
    runtimes: Sequence[Runtime]
    settings: GateSettings
    model_dir: Path
    """The original model, for the reference."""
    adapters: Mapping[str, Path] = field(default_factory=dict)
    """The original PEFT folder of each adapter in the bundle."""
    merged: Sequence[Path] = ()
    """The PEFT folders that were folded into the checkpoint."""
    workdir: Path
    """Receives each runtime's logs and recording, under its name."""
    digests: Mapping[str, str] = field(default_factory=dict)
    """Digests for the verdict keys, named engine, draft, tokenizer, serving, model, adapters/X."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """What the report says was judged, by label, such as `model` or `engine key`."""
    mismatch: Callable[[str], str | None] = lambda _: None
    """Says why `model` or `adapters/X` is not what the engine was built from, if that is known."""
    checkpoint: Callable[[], Path] | None = None
    """Gets the checkpoint of a quantized engine, or of another once it has failed."""
    draft_tokenizer: Path | None = None
    reproduce: str = ""
    """A command that repeats this run."""
    title: str = "engine"
    for_release: bool = True
    """A release needs a runtime that executes the built engine."""

    @cached_property
    def tokens(self) -> Tokens:
        """The original model's tokenizer and end ids."""
        return load_tokens(self.model_dir)


class VerdictCache(Protocol):
    """Keeps the verdict of each group of requests between runs."""

    def get(self, key: str, /) -> dict[str, Any] | None: ...

    def put(self, key: str, verdict: dict[str, Any], /) -> None: ...
