"""The recipe's `toolchain` and `quantization` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from enginesmith.machine import BackendName, Target, ToolchainName
from enginesmith.values import Count, Section

MAX_CALIBRATION_PROMPTS = 100_000


class GpuDescription(Section):
    """Any NVIDIA GPU with this compute capability and at least this much memory."""

    compute_capability: Annotated[float, Field(ge=5, lt=100)]
    memory_gib: Annotated[float, Field(ge=1, le=4096)]


class ToolchainSettings(Section):
    name: ToolchainName = "torch"
    version: str | None = None
    """Exact. Required for tensorrt_llm; for torch, the installed one by default."""
    gpu: Annotated[str, Field(max_length=200)] | None = None
    """Such as A100-80GB. Left out, torch builds for this machine's CPU."""
    backend: BackendName | None = None
    """Of tensorrt_llm. Left out, it is tensorrt, which builds an engine; pytorch builds none."""

    @classmethod
    def of(cls, target: Target) -> Self:
        """Return the settings that give exactly this target."""
        return cls(name=target.toolchain, **target.model_dump(exclude={"toolchain"}))

    @field_validator("backend")
    @classmethod
    def _only_of_tensorrt_llm(cls, backend: Any, info: ValidationInfo) -> Any:
        if backend and info.data.get("name") == "torch":
            raise ValueError("only tensorrt_llm has backends. Add `name: tensorrt_llm`")
        return backend

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @field_validator("gpu", mode="before")
    @classmethod
    def _description_as_name(cls, gpu: Any) -> Any:
        if not isinstance(gpu, dict):
            return gpu
        described = GpuDescription.model_validate(gpu)
        return f"SM{described.compute_capability * 10:.0f}-{described.memory_gib:.4g}GB"


class Quantization(Section):
    """Done by the toolchain, on the worker that builds. torch takes only weight-only methods."""

    method: Literal["int8_weight_only", "int4_weight_only", "int4_awq", "fp8"]
    kv_cache: Literal["int8", "fp8"] | None = None
    group_size: Annotated[Count, Field(le=4096)] = 128
    calibration: str | tuple[str, ...] | None = None
    """Sample prompts, or a file of them, for methods that calibrate."""

    @model_validator(mode="before")
    @classmethod
    def _method_alone(cls, data: Any) -> Any:
        return {"method": data} if isinstance(data, str) else data

    @property
    def calibrates(self) -> bool:
        return self.kv_cache is not None or "weight_only" not in self.method

    def identity(self) -> dict[str, Any]:
        """What a key holds of it, besides the calibration prompts."""
        grouped = {"group_size"} if self.method == "int4_awq" else set()
        return self.model_dump(include={"method", "kv_cache", *grouped})
