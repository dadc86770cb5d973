"""Checks PEFT adapters against their base model, and packs them as TensorRT-LLM takes them."""

from enginesmith.lora.convert import LORA_VERSION, convert_adapter
from enginesmith.lora.tensors import check_adapter_tensors

__all__ = ["LORA_VERSION", "check_adapter_tensors", "convert_adapter"]
