"""A recipe pinned to exact inputs. Each stage derives its keys from this."""

from collections.abc import Callable
from typing import Any

from enginesmith.engine.info import EngineInfo
from enginesmith.engine.runtime import SERVE_FOLDER, WEIGHTS_FOLDER, Runtime
from enginesmith.machine import Target
from enginesmith.recipe import Recipe
from enginesmith.runtimes import load_runtime
from enginesmith.sources.source import Source
from enginesmith.toolchains.interface import EnginePlan, EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from enginesmith.values import Value


class Part(Value):
    """One engine of a release: the model's, or its draft's."""

    source: Source
    tokenizer: dict[str, str]
    """The digest of each tokenizer and generation file."""
    vocabulary: str
    """The digest of what turns text into ids: the tokenizer without its chat template."""
    merged: tuple[Source, ...] = ()
    request: EngineRequest
    engine: EnginePlan
    target: Target

    @property
    def label(self) -> str:
        return "draft" if self.request.is_draft else "model"

    def role(self, output: str) -> str:
        """Return the role of one of its outputs, such as "checkpoint" or "draft checkpoint"."""
        return f"draft {output}" if self.request.is_draft else output

    @property
    def folder(self) -> str:
        """The folder of a release that states its limits, which is also that output's role."""
        if not self.target.has_engine:
            return SERVE_FOLDER
        return "draft" if self.request.is_draft else "engine"

    @property
    def folders(self) -> list[str]:
        """Every folder of a release that running it takes, besides the tokenizer and adapters."""
        return [self.folder] if self.target.has_engine else [WEIGHTS_FOLDER, self.folder]

    @property
    def converted_by_toolchain(self) -> bool:
        return self.request.model.family is None or self.request.quantization is not None

    @property
    def judged_by_checkpoint(self) -> bool:
        """Whether the gate needs the checkpoint. A torch engine holds its own."""
        request = self.request
        is_unpacked = request.quantization and request.model.family and not request.is_draft
        return bool(is_unpacked) and self.target.toolchain != "torch"

    @property
    def calibration(self) -> tuple[str, ...]:
        quantization = self.request.quantization
        prompts = quantization and quantization.calibrates and quantization.calibration
        return prompts if isinstance(prompts, tuple) else ()

    @property
    def expected_engine(self) -> EngineInfo:
        """Enough of what the builder will report to ask a runtime about it."""
        request, flags = self.request, self.engine.flags
        plugins = {
            name: flags.get(name) != "disable" for name in ("context_fmha", "remove_input_padding")
        }
        return EngineInfo(
            toolchain=self.target.toolchain,
            version=self.target.version,
            **request.model_dump(include={"dtype", "tp_size", "pp_size", "lora"}),
            vocab_size=request.model.vocab_size,
            limits=self.engine.limits,
            quantization=request.quantization and request.quantization.method,
            max_draft_len=flags.get("max_draft_len") or 0,
            attention_window=request.model.sliding_window,
            layer_windows=request.model.layer_windows,
            config={"build_config": {"plugin_config": plugins}},
        )


class Plan(Value):
    """Everything that decides a release, in a form that any worker can be handed."""

    recipe: Recipe
    model: Part
    draft: Part | None
    adapters: dict[str, Source]
    """The adapters that are not merged."""
    shipped: dict[str, str] = {}
    """The origin of each adapter that a person shipped on top of the recipe."""
    carried: dict[str, str] = {}
    """`shipped_sources` of the release that this plan started from."""
    licenses: dict[str, str]
    """The digest of each licence file, by its path under licenses/."""
    runtimes: tuple[str, ...]
    suite: dict[str, Any]
    serving: dict[str, Any] | None
    """What decides Triton's repository, or trtllm-serve's configuration. None without either."""
    warnings: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def target(self) -> Target:
        return self.model.target

    @property
    def toolchain(self) -> ToolchainSettings:
        """The toolchain's settings, with nothing left to a worker's defaults."""
        return ToolchainSettings.of(self.target)

    @property
    def parts(self) -> list[Part]:
        return [self.model, self.draft] if self.draft else [self.model]

    @property
    def ranks(self) -> int:
        """How many GPUs it takes to run."""
        return max(part.request.tp_size * part.request.pp_size for part in self.parts)

    @property
    def sources(self) -> dict[str, Source]:
        return name_sources(self.parts, self.adapters)

    @property
    def shipped_sources(self) -> dict[str, str]:
        """The location in the store of each shipped adapter, which stands for its content."""
        return {name: self.recipe.adapters[name].source for name, o in self.shipped.items() if o}

    @property
    def worker_sources(self) -> list[Source]:
        """The sources that a GPU worker reads: for the reference, and for its converter."""
        unread = "draft" if not self.converted_by_toolchain else None
        return [source for name, source in self.sources.items() if name != unread]

    @property
    def converted_by_toolchain(self) -> bool:
        """Whether converting takes TensorRT-LLM, and so a GPU worker."""
        return any(part.converted_by_toolchain for part in self.parts)

    @property
    def on_gpu(self) -> bool:
        return not self.target.gpu.startswith("cpu-")

    def of_parts(self, describe: Callable[[Part], dict[str, Any]]) -> dict[str, Any]:
        """Return the description of the model, with that of the draft under "draft"."""
        return describe(self.model) | ({"draft": describe(self.draft)} if self.draft else {})

    def load_runtimes(self) -> list[Runtime]:
        """Return the runtimes that the gate runs."""
        return [load_runtime(name, self.target, self.recipe.serving) for name in self.runtimes]


def name_sources(parts: list[Part], adapters: dict[str, Source]) -> dict[str, Source]:
    """Every source of a release, by the folder of its licence files."""
    merged = {f"merged/{n}": source for n, source in enumerate(parts[0].merged, start=1)}
    named = {f"adapters/{name}": source for name, source in adapters.items()}
    return {part.label: part.source for part in parts} | merged | named
