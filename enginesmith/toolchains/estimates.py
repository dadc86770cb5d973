"""Rough needs of each stage, from the model's config alone."""

import math

from enginesmith.toolchains.interface import EnginePlan, EngineRequest
from enginesmith.values import DTYPE_BYTES, Value

GIB = 1 << 30
_CALIBRATION_PACE = 600
_QUANTIZED_BYTES = {"int8_weight_only": 1, "fp8": 1, "int4_weight_only": 0.5, "int4_awq": 0.5}


class Estimate(Value):
    disk_bytes: int
    """Written by the stage."""
    memory_bytes: int
    """Of the host."""
    timeout_seconds: int
    """Many times what a healthy run takes."""
    gpus: int
    """Where the target is a GPU."""


def estimate(request: EngineRequest, plan: EnginePlan) -> dict[str, Estimate]:
    model, ranks = request.model, request.tp_size * request.pp_size
    source = _source_bytes(request)
    rank = rank_weight_bytes(request)
    vendor_converts = model.family is None or request.quantization is not None
    largest_tensor = model.hidden_size * max(model.vocab_size, model.intermediate_size) * 4
    reference = model.parameter_count * 4 + plan.limits.max_seq_len * model.hidden_size * 64

    def needs(disk: int, memory: int, seconds_per_gib: int, gpus: int) -> Estimate:
        return Estimate(
            disk_bytes=disk,
            memory_bytes=memory,
            timeout_seconds=_timeout(request, seconds_per_gib),
            gpus=gpus,
        )

    return {
        "download": needs(source, GIB // 2, 600, 0),
        # Our converter streams tensor by tensor; TensorRT-LLM's loads the whole model.
        "convert": needs(rank * ranks, 2 * GIB + source + rank, _CALIBRATION_PACE, 1)
        if vendor_converts
        else needs(rank * ranks, GIB // 2 + 2 * largest_tensor, 120, 0),
        # A rank's weights are held as loaded, in the network, and in the serialized engine.
        "build": needs(rank * ranks, 2 * GIB + 3 * rank, 300, 1),
        "validate": needs(GIB // 16, GIB * ranks + max(reference, rank * ranks), 600, ranks),
    }


def rank_weight_bytes(request: EngineRequest) -> int:
    """Of the fullest rank. The embedding is never split, and it and the head never quantized."""
    model, full = request.model, DTYPE_BYTES[request.dtype]
    table = model.vocab_size * model.hidden_size
    layers = model.parameter_count - table * (1 if model.tied_embeddings else 2)
    each = _QUANTIZED_BYTES[request.quantization.method] if request.quantization else full
    head = table / request.tp_size if request.pp_size == 1 else 0
    if model.tied_embeddings and request.tp_size == 1:
        head = 0  # the builder shares it with the embedding
    return math.ceil(layers * each / (request.tp_size * request.pp_size) + (table + head) * full)


def rank_kv_cache_bytes(request: EngineRequest, tokens: int) -> int:
    model, quantization = request.model, request.quantization
    each = 1 if quantization and quantization.kv_cache else DTYPE_BYTES[request.dtype]
    heads = math.ceil(model.num_kv_heads / request.tp_size)
    return 2 * (model.num_layers // request.pp_size) * heads * model.head_size * tokens * each


def conversion_timeout(request: EngineRequest) -> int:
    """For TensorRT-LLM's own converter."""
    return _timeout(request, _CALIBRATION_PACE)


def _source_bytes(request: EngineRequest) -> int:
    return request.model.parameter_count * DTYPE_BYTES.get(request.model.source_dtype or "", 4)


def _timeout(request: EngineRequest, seconds_per_gib: int) -> int:
    return 1800 + math.ceil(seconds_per_gib * _source_bytes(request) / GIB)
