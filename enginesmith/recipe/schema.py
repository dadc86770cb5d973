"""The keys of a recipe. Each section's settings are declared beside the code that uses them."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from enginesmith.bench.settings import BenchSettings
from enginesmith.gate.settings import GateSettings
from enginesmith.serving.settings import ServingSettings
from enginesmith.sources.locations import Kind, Reference
from enginesmith.toolchains.flags import read_flags
from enginesmith.toolchains.settings import Quantization, ToolchainSettings
from enginesmith.values import MAX_ADAPTERS, MAX_DRAFT_TOKENS, Count, Dtype, Name, Section, Value

MAX_RANKS = 1024


def _mapping_or_text(flags: Any) -> Any:
    if flags is None:
        return {}
    if not isinstance(flags, dict | str):
        raise ValueError("expected a mapping of flags, or one string of them")
    return flags


BuildFlags = Annotated[dict[str, Any] | str, BeforeValidator(_mapping_or_text)]
Location = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Ranks = Annotated[Count, Field(le=MAX_RANKS)]


class Pinnable(Section):
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    subfolder: str | None = None

    _kind: ClassVar[Kind] = "model"
    _location_key: ClassVar[str] = "model"

    @property
    def reference(self) -> Reference:
        location = getattr(self, self._location_key)
        return Reference(self._kind, location, self.revision, self.subfolder)

    def moved(self, move: Callable[[Reference], Reference]) -> Self:
        new = move(self.reference)
        pins = {"revision": new.revision, "subfolder": new.subfolder}
        return self.model_copy(update={self._location_key: new.location, **pins})


class Adapter(Pinnable):
    source: Location
    merge: bool = False
    """Fold it into the checkpoint, so that every request gets it."""

    _kind = "adapter"
    _location_key = "source"

    @model_validator(mode="before")
    @classmethod
    def _source_alone(cls, data: Any) -> Any:
        return {"source": data} if isinstance(data, str) else data


class Draft(Pinnable):
    model: Location
    tokens: Annotated[Count, Field(le=MAX_DRAFT_TOKENS)] = 4
    """How many it proposes at a time."""
    tp_size: Ranks = 1
    build: BuildFlags = {}

    @model_validator(mode="before")
    @classmethod
    def _model_alone(cls, data: Any) -> Any:
        return {"model": data} if isinstance(data, str) else data


class Variant(Value):
    """Which of a file's variants a recipe is."""

    name: Name
    order: tuple[Name, ...] = ()
    """All the file's variants. Empty where the recipe was read back from a release."""


class Recipe(Pinnable):
    """What to build. A file with `variants` gives one of these for each."""

    name: Name
    model: Location
    dtype: Literal["auto", Dtype] = "auto"
    tp_size: Ranks = 1
    pp_size: Ranks = 1
    toolchain: ToolchainSettings = ToolchainSettings()
    quantization: Quantization | None = None
    build: BuildFlags = {}
    adapters: Annotated[dict[Name, Adapter], Field(max_length=MAX_ADAPTERS)] = {}
    draft: Draft | None = None
    gate: GateSettings = Field(default=GateSettings(), alias="validate")
    serving: ServingSettings = ServingSettings()
    benchmark: BenchSettings | None = None
    variant: Variant | None = None
    """Not a key that people write: loading sets it."""

    _other_keys = ("variants",)

    @property
    def variant_name(self) -> str | None:
        return self.variant.name if self.variant else None

    @property
    def label(self) -> str:
        """Its name and its variant's, for logs and the names of runs."""
        return f"{self.name} ({self.variant.name})" if self.variant else self.name

    def written(self) -> dict[str, Any]:
        """The keys that were given, which `parse_recipe` reads back."""
        return self.model_dump(mode="json", exclude_unset=True, exclude={"variant"})

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, data: Any) -> Any:
        """A section whose lines are all commented out means its defaults."""
        sections = ("toolchain", "build", "adapters", "validate", "serving")
        if not isinstance(data, dict):
            return data
        return {key: v for key, v in data.items() if not (v is None and key in sections)}

    @model_validator(mode="before")
    @classmethod
    def _runtime_without_an_engine(cls, data: Any) -> Any:
        """The default runtimes load an engine, so a release without one has its own default."""
        match data:
            case {"toolchain": {"backend": "pytorch"}}:
                if isinstance(gate := data.get("validate") or {}, dict):
                    return {**data, "validate": {"runtimes": ["openai"]} | gate}
        return data

    def without_adapters(self, names: Collection[str]) -> "Recipe":
        """A copy to check further after these adapters were refused, and without their flags."""
        if not names:
            return self
        kept = {name: adapter for name, adapter in self.adapters.items() if name not in names}
        flags = read_flags(self.build)
        build = {name: v for name, v in flags.items() if name not in ("lora_dir", "lora_plugin")}
        return self.model_copy(update={"adapters": kept, "build": build})

    def with_sources(self, move: Callable[[Reference], Reference]) -> "Recipe":
        """A copy whose model, draft and adapters have each been through `move`."""
        adapters = {name: adapter.moved(move) for name, adapter in self.adapters.items()}
        draft = self.draft and self.draft.moved(move)
        return self.moved(move).model_copy(update={"adapters": adapters, "draft": draft})
