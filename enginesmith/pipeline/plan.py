"""A recipe pinned to exact inputs, and the keys that follow from them.

Each `*_inputs` is the readable form of a key. Manifests keep them, so a miss can say what changed.
"""

from functools import cached_property
from typing import Any

from enginesmith.checkpoint import CONVERTER_VERSION
from enginesmith.engine.info import EngineInfo
from enginesmith.hashing import key_of
from enginesmith.lora import LORA_VERSION
from enginesmith.machine import Target
from enginesmith.recipe import Recipe
from enginesmith.sources.source import Source
from enginesmith.toolchains.interface import EnginePlan, EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from enginesmith.values import Value

KEY_VERSION = 1
Inputs = dict[str, Any]


def stage_key(inputs: Inputs) -> str:
    return key_of({"format_version": KEY_VERSION, **inputs})


class Part(Value):
    """One engine of a release: the model's, or its draft's."""

    source: Source
    tokenizer: dict[str, str]
    """The digest of each tokenizer and generation file."""
    merged: tuple[Source, ...] = ()
    request: EngineRequest
    engine: EnginePlan
    target: Target

    @property
    def label(self) -> str:
        return "draft" if self.request.is_draft else "model"

    @property
    def folder(self) -> str:
        """In a release."""
        return "draft" if self.request.is_draft else "engine"

    @property
    def converted_by_toolchain(self) -> bool:
        return self.request.model.family is None or self.request.quantization is not None

    @property
    def calibration(self) -> tuple[str, ...]:
        quantization = self.request.quantization
        prompts = quantization and quantization.calibrates and quantization.calibration
        return prompts if isinstance(prompts, tuple) else ()

    @property
    def expected_engine(self) -> EngineInfo:
        """Enough of what the builder will report to ask a runtime about it."""
        request, flags = self.request, self.engine.flags
        plugins = {"context_fmha": flags.get("context_fmha") != "disable"}
        return EngineInfo(
            toolchain=self.target.toolchain,
            version=self.target.version,
            **request.model_dump(include={"dtype", "tp_size", "pp_size", "lora"}),
            vocab_size=request.model.vocab_size,
            limits=self.engine.limits,
            quantization=request.quantization and request.quantization.method,
            max_draft_len=flags.get("max_draft_len") or 0,
            attention_window=request.model.sliding_window,
            config={"build_config": {"plugin_config": plugins}},
        )

    @property
    def download_inputs(self) -> Inputs:
        return self.source.content | self.tokenizer

    @property
    def checkpoint_inputs(self) -> Inputs:
        request, quantization = self.request, self.request.quantization
        return self.source.content | {
            "dtype": request.dtype,
            "tp_size": request.tp_size,
            "pp_size": request.pp_size,
            "merged_adapters": [source.key for source in self.merged],
            "quantization": quantization and quantization.identity(),
            "calibration": key_of([self.calibration, self.tokenizer]) if self.calibration else None,
            "converter": str(self.target) if self.converted_by_toolchain else CONVERTER_VERSION,
        }

    @property
    def engine_inputs(self) -> Inputs:
        return {"checkpoint": self.checkpoint_key, **self.target.model_dump(), **self.engine.flags}

    @property
    def tokenizer_key(self) -> str:
        return stage_key(self.download_inputs)

    @property
    def checkpoint_key(self) -> str:
        return stage_key(self.checkpoint_inputs)

    @property
    def engine_key(self) -> str:
        return stage_key(self.engine_inputs)


class Plan(Value):
    recipe: Recipe
    model: Part
    draft: Part | None
    adapters: dict[str, Source]
    """Those that are not merged."""
    licenses: dict[str, str]
    """The digest of each licence file, by its path under licenses/."""
    runtimes: tuple[str, ...]
    suite: Inputs
    serving: Inputs | None
    """None where Triton is not validated."""
    warnings: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.recipe.name

    @property
    def target(self) -> Target:
        return self.model.target

    @property
    def toolchain(self) -> ToolchainSettings:
        """With nothing left to the defaults of whichever worker reads it."""
        target = self.target
        return ToolchainSettings(name=target.toolchain, version=target.version, gpu=target.gpu)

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
    def worker_sources(self) -> list[Source]:
        """What a build worker reads: the reference's files, and what its converter takes."""
        unread = "draft" if self.draft and not self.draft.converted_by_toolchain else None
        return [source for name, source in self.sources.items() if name != unread]

    def adapter_inputs(self, name: str) -> Inputs:
        return self.adapters[name].content | {
            "base_config": self.model.source.config_digest,
            "dtype": self.model.request.dtype,
            "converter": LORA_VERSION,
        }

    def adapter_key(self, name: str) -> str:
        return stage_key(self.adapter_inputs(name))

    @property
    def licenses_key(self) -> str:
        return stage_key(self.licenses)

    @cached_property
    def inputs(self) -> dict[str, Inputs]:
        """By stage."""

        def of_parts(attribute: str) -> Inputs:
            draft = {"draft": getattr(self.draft, attribute)} if self.draft else {}
            return {**getattr(self.model, attribute), **draft}

        benchmark = self.recipe.benchmark
        return {
            "download": of_parts("download_inputs"),
            "convert": of_parts("checkpoint_inputs"),
            "build": of_parts("engine_inputs"),
            "lora": {name: self.adapter_inputs(name) for name in self.adapters},
            "validate": {
                "engine": self.model.engine_key,
                "draft": self.draft and self.draft.engine_key,
                "adapters": {name: self.adapter_key(name) for name in self.adapters},
                "tokenizer": self.model.tokenizer,
                "runtimes": sorted(self.runtimes),
                "suite": self.suite,
                "serving": self.serving,
            },
            "benchmark": benchmark.identity() if benchmark else {},
            "publish": {"name": self.name, "licenses": self.licenses},
        }

    @cached_property
    def keys(self) -> dict[str, str]:
        release = {stage: self.inputs[stage] for stage in ("validate", "benchmark", "publish")}
        return {
            "source": self.model.source.key,
            "checkpoint": self.model.checkpoint_key,
            "engine": self.model.engine_key,
            "release": stage_key(release),
        }


def name_sources(parts: list[Part], adapters: dict[str, Source]) -> dict[str, Source]:
    """Every source of a release, by the folder of its licence files."""
    merged = {f"merged/{n}": source for n, source in enumerate(parts[0].merged, start=1)}
    named = {f"adapters/{name}": source for name, source in adapters.items()}
    return {part.label: part.source for part in parts} | merged | named
