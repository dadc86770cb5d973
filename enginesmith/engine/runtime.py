"""The one interface of every runtime. Runtimes only record; the gate judges."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from enginesmith.engine.info import EngineInfo, Limits, read_engine
from enginesmith.files import read_json
from enginesmith.values import Value

# What a release without an engine holds in its place.
WEIGHTS_FOLDER, SERVE_FOLDER, SERVE_INFO_FILE = "model", "trtllm-serve", "info.json"


@dataclass(frozen=True)
class Bundle:
    """A folder laid out like a fetched release. Its entries may be links."""

    root: Path
    model_dir: Path | None = None
    """The original Hugging Face model, for runtimes that load it instead of the engine."""

    @property
    def engine_dir(self) -> Path:
        return self.root / "engine"

    @property
    def has_engine(self) -> bool:
        return not self.serve_dir.is_dir()

    @property
    def weights_dir(self) -> Path:
        """The original weights, in a release without an engine."""
        return self.root / WEIGHTS_FOLDER

    @property
    def serve_dir(self) -> Path:
        """trtllm-serve's configuration, in a release without an engine."""
        return self.root / SERVE_FOLDER

    @property
    def tokenizer_dir(self) -> Path:
        """Also holds the model's config.json, even where there is no tokenizer."""
        return self.root / "tokenizer"

    @property
    def draft_dir(self) -> Path | None:
        """The draft model's engine."""
        return self.root / "draft" if (self.root / "draft").is_dir() else None

    @property
    def model_folders(self) -> dict[str, Path]:
        """Its engine and any draft, or its weights and their configuration, by folder name."""
        if not self.has_engine:
            return {WEIGHTS_FOLDER: self.weights_dir, SERVE_FOLDER: self.serve_dir}
        return {"engine": self.engine_dir} | ({"draft": self.draft_dir} if self.draft_dir else {})

    @property
    def triton_template_dir(self) -> Path:
        """The Triton repository before its paths are filled in."""
        return self.root / "triton-template"

    @property
    def adapters(self) -> dict[str, Path]:
        """Each folder holds the packed arrays and the PEFT files regenerated from them."""
        return {path.name: path for path in sorted((self.root / "adapters").glob("*"))}

    @cached_property
    def engine(self) -> EngineInfo:
        """The engine's dtype, layout and limits, or those of the weights that stand for one."""
        if self.has_engine:
            return read_engine(self.engine_dir)
        return EngineInfo.model_validate(read_json(self.serve_dir / SERVE_INFO_FILE))


class Message(Value):
    """One turn of a chat."""

    role: str
    content: str


class Request(Value):
    """One greedy generation."""

    id: str
    prompt_ids: tuple[int, ...]
    text: str | None = None
    """What a client would type to get `prompt_ids`. Runtimes that take text send this instead."""
    messages: tuple[Message, ...] = ()
    """The chat that the template turns into `prompt_ids`. Runtimes that take chat send this."""
    max_new_tokens: int
    end_ids: tuple[int, ...] = ()
    """Any of these ends the answer. Empty: run to the length."""
    adapter: str | None = None
    speculate: bool = False


class Answer(Value):
    id: str
    prompt_ids: tuple[int, ...] = ()
    """The ids that the runtime really used."""
    prompt_tokens: int | None = None
    """How many it used, from a runtime that does not say which."""
    output_ids: tuple[int, ...] = ()
    """Without the prompt, padding, or the id that ended it."""
    log_probs: tuple[float | None, ...] = ()
    """The natural logarithm of each output id's probability, over the whole vocabulary at
    temperature 1. It is None where a value is missing, and empty if the runtime gives none."""
    finish_reason: Literal["length", "end", "error"]
    text: str | None = None
    """From runtimes that answer in text."""
    is_partial: bool = False
    """Whether `output_ids` is only the start of the answer. `text` may then tell the rest."""
    error: str | None = None
    seconds: float | None = None
    """From submission to the last token."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Recording(Value):
    runtime: str
    answers: tuple[Answer, ...] = ()
    """Those that arrived, also when the runtime died later."""
    failure: str | None = None
    """Why it did not start, crashed or timed out."""
    log: str = ""
    """The end of its output."""
    seconds: float | None = None
    """Spent answering, without loading."""
    wall_seconds: float = 0
    """Spent in all, with loading. The gate sets it."""
    details: dict[str, Any] = {}
    """Such as the libraries that it loaded."""


Batch = Sequence[Request]


class Runtime(ABC):
    name: str
    executes_engine = True
    """Whether it runs the built engine. Publishing needs one that does."""
    advisory = False
    """Its answers are reported, but never block a release."""
    takes_text = False
    serves_repository = False
    """Whether it runs the Triton repository, which the release must then hold."""
    speculates = False
    always_stops = False
    """Whether it stops at the model's end ids even when a request has none."""

    def installed_version(self) -> str:
        """Return the version of the software on this machine that would answer the requests.

        A verdict is only reused under the same one. Empty means that the engine's own version
        says it all, or that the runtime is not installed.
        """
        return ""

    def why_unavailable(self) -> str | None:
        """Return what this machine lacks for the runtime, beyond what the toolchain needs."""
        return None

    def limits(self, engine: EngineInfo) -> Limits:
        """What this runtime accepts; `max_input_len` is its longest prompt."""
        return engine.limits

    def doubts(self, engine: EngineInfo) -> list[str]:
        """Return why it may fail with an engine that other runtimes take.

        A runtime with doubts is left out of a recipe's default runtimes.
        """
        return []

    @abstractmethod
    def run(
        self, bundle: Bundle, batches: Sequence[Batch], workdir: Path, timeout_seconds: float
    ) -> Recording:
        """Load once, submit each batch's requests together, and end every process.

        A failure to start, a crash or a timeout is recorded, not raised. Logs go in `workdir`
        as *.log.
        """
