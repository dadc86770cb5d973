"""The one interface of every toolchain."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginesmith.engine.info import Limits, LoraCapacity
from enginesmith.errors import InputError
from enginesmith.machine import Target
from enginesmith.model.spec import ModelSpec
from enginesmith.toolchains.settings import Quantization
from enginesmith.values import Dtype, Value


class EngineRequest(Value):
    model: ModelSpec
    dtype: Dtype
    tp_size: int = 1
    pp_size: int = 1
    flags: dict[str, Any] | str = {}
    """The recipe's `build`, as written."""
    lora: LoraCapacity | None = None
    """What the recipe's unmerged adapters need, together."""
    merges_adapters: bool = False
    quantization: Quantization | None = None
    draft_tokens: int = 0
    """Above zero, this engine checks that many tokens of a draft at a time."""
    is_draft: bool = False


class EnginePlan(Value):
    flags: dict[str, Any]
    """Resolved as the builder would, and only those that touch the engine: its key holds them."""
    limits: Limits
    command: tuple[str, ...]
    """With CHECKPOINT_DIR and ENGINE_DIR standing for those folders. Empty if nothing is built."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ConvertJob:
    request: EngineRequest
    model_dir: Path
    calibration_prompts: tuple[str, ...]
    out: Path
    scratch: Path


@dataclass(frozen=True)
class BuildJob:
    request: EngineRequest
    plan: EnginePlan
    checkpoint_dir: Path
    out: Path
    scratch: Path
    timing_cache: Path
    """Read if it exists. What the builder leaves here is kept for the next build."""
    fresh: bool = False
    """Reuse nothing from earlier builds."""


class Toolchain(ABC):
    """Creating one, and `plan`, need no GPU and import neither torch nor Prefect."""

    target: Target
    """As declared by the recipe."""

    @abstractmethod
    def plan(self, request: EngineRequest) -> EnginePlan:
        """Refuse what is sure to fail and warn of what may."""

    @abstractmethod
    def measure(self, gpus_needed: int = 1, *, to_build: bool = True) -> dict[str, Any]:
        """This worker's hardware and versions, for the manifest. Refuses a mismatch."""

    def build(self, job: BuildJob) -> None:
        """Fill `job.out` with a complete engine."""
        raise InputError(f"{self.target} builds no engine.")

    def convert(self, job: ConvertJob) -> None:
        """Make a checkpoint that our converter cannot: quantized, or another architecture."""
        raise InputError(f"The {self.target.toolchain} toolchain has no converter of its own.")
