"""Rough needs of each stage, from the model's config alone."""

import math
from collections.abc import Sequence

from enginesmith.gpus import GIB as GIB
from enginesmith.gpus import GpuKind
from enginesmith.toolchains.interface import EnginePlan, EngineRequest
from enginesmith.values import DTYPE_BYTES, Value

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


class GpuMemory(Value):
    """How the memory of the fullest GPU is shared out while it serves."""

    total_bytes: int
    weights_bytes: int
    working_bytes: int
    """CUDA itself, and the activations of one step."""
    kv_cache_bytes: int
    kv_cache_tokens: int
    sequence_tokens: int
    """What one sequence of full length keeps in the KV cache."""
    sequences: int
    """How many of those fit in it at once."""


def estimate(request: EngineRequest, plan: EnginePlan) -> dict[str, Estimate]:
    """The needs of each stage, by its name."""
    model, ranks = request.model, request.tp_size * request.pp_size
    source = _source_bytes(request)
    rank = rank_weight_bytes(request)
    vendor_converts = model.family is None or request.quantization is not None
    # With a quantized KV cache, ModelOpt leaves weight-only matrices for the builder to round.
    quantization = request.quantization
    is_left = quantization and quantization.kv_cache and "weight_only" in quantization.method
    checkpoint = model.parameter_count * DTYPE_BYTES[request.dtype] if is_left else rank * ranks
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
        "package": needs(source, GIB // 2, 600, 0),
        # Our converter streams tensor by tensor; TensorRT-LLM's loads the whole model.
        "convert": needs(checkpoint, 2 * GIB + source + rank, _CALIBRATION_PACE, 1)
        if vendor_converts
        else needs(rank * ranks, GIB // 2 + 2 * largest_tensor, 120, 0),
        # A rank's weights are held as loaded, in the network, and in the serialized engine.
        # However small the model, the torch toolchain runs two compilers at once.
        "build": needs(rank * ranks, max(4 * GIB, 2 * GIB + 3 * rank), 300, 1),
        "validate": needs(GIB // 16, GIB * ranks + max(reference, rank * ranks), 600, ranks),
    }


def gpu_memory(
    engines: Sequence[tuple[EngineRequest, EnginePlan]],
    gpu: GpuKind,
    cache_fraction: float,
    max_cache_tokens: int | None = None,
) -> GpuMemory:
    """For a model, which comes first, and a draft that shares its GPU."""
    request, plan = engines[0]
    total = int(gpu.memory_gib * GIB)
    weights = sum(rank_weight_bytes(each) for each, _ in engines)
    working = GIB + sum(_activation_bytes(*engine) for engine in engines)
    token_bytes = max(1, rank_kv_cache_bytes(request, 1))
    tokens = int(max(0, total - weights - working) * cache_fraction / token_bytes)
    tokens = min(tokens, max_cache_tokens or tokens)
    length = cached_tokens(request, plan.limits.max_seq_len)
    return GpuMemory(
        total_bytes=total,
        weights_bytes=weights,
        working_bytes=working,
        kv_cache_bytes=tokens * token_bytes,
        kv_cache_tokens=tokens,
        sequence_tokens=length,
        sequences=tokens // length,
    )


def cached_tokens(request: EngineRequest, max_seq_len: int) -> int:
    """How many tokens of a full sequence the KV cache keeps: no more than a window holds."""
    return min(max_seq_len, request.model.sliding_window or max_seq_len)


def _activation_bytes(request: EngineRequest, plan: EnginePlan) -> int:
    """Layers reuse one workspace, so it is one layer's at max_num_tokens, and a batch's logits."""
    model, limits = request.model, plan.limits
    width = 6 * model.hidden_size + 3 * model.intermediate_size // request.tp_size
    rows = (
        limits.max_num_tokens if plan.flags.get("gather_context_logits") else limits.max_batch_size
    )
    return limits.max_num_tokens * width * DTYPE_BYTES[request.dtype] + rows * model.vocab_size * 4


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
    """What this many tokens take in one rank's KV cache."""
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
