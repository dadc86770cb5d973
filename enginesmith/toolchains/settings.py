"""The recipe's `toolchain` and `quantization` sections."""

from typing import Any, Literal

from pydantic import model_validator

from enginesmith.machine import ToolchainName
from enginesmith.values import Count, Section


class ToolchainSettings(Section):
    name: ToolchainName = "torch"
    version: str | None = None
    """Exact. Required for tensorrt_llm; for torch, the installed one by default."""
    gpu: str | None = None
    """Such as A100-80GB. Left out, torch builds for this machine's CPU."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data


class Quantization(Section):
    """Done by TensorRT-LLM's own converter, on the GPU worker."""

    method: Literal["int8_weight_only", "int4_weight_only", "int4_awq", "fp8"]
    kv_cache: Literal["int8", "fp8"] | None = None
    group_size: Count = 128
    calibration: str | tuple[str, ...] | None = None
    """Sample prompts, or a text or JSON Lines file of them, for methods that calibrate."""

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
