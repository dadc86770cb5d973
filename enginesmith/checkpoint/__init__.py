"""Streams a Hugging Face model into a TensorRT-LLM checkpoint, split by TP and PP."""

from enginesmith.checkpoint.convert import (
    CONVERTER_VERSION,
    check_tensors,
    convert_checkpoint,
    read_convertible,
)

__all__ = ["CONVERTER_VERSION", "check_tensors", "convert_checkpoint", "read_convertible"]
