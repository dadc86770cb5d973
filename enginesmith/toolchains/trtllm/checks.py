"""Refuses what is sure to fail on the GPU worker, and warns of what may."""

from collections.abc import Iterator

from enginesmith.gpus import GpuKind
from enginesmith.mistakes import mistake
from enginesmith.toolchains.estimates import (
    GIB,
    cached_tokens,
    rank_kv_cache_bytes,
    rank_weight_bytes,
)
from enginesmith.toolchains.flags.agreement import TYPED_PLUGINS
from enginesmith.toolchains.flags.table import Series
from enginesmith.toolchains.interface import EngineRequest
from enginesmith.toolchains.trtllm.resolution import (
    EXTERNAL_DRAFT,
    Flags,
    Resolution,
    context_length,
)
from enginesmith.values import DTYPE_BYTES

_FIRST_SM = {"fp8": 89, "nvfp4": 100}
_NEWER_GPUS = {"fp8": "an L40S, H100 or later", "nvfp4": "a B200 or later"}
_FIRST_SERIES = {100: (0, 17), 103: (1, 1), 120: (0, 20), 121: (1, 2)}
"""The first version that supports each of the newer compute capabilities."""
_ATTENTION_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_MODES_WITH_OWN_WEIGHTS = ("medusa", "explicit_draft_tokens", "eagle")


def check(
    request: EngineRequest, resolution: Resolution, series: Series, gpu: GpuKind | None
) -> list[str]:
    """Report the mistakes, and return the warnings. Without a GPU, what needs none is checked."""
    flags = resolution.flags
    mistake(
        *(_beyond_the_gpu(request, resolution, series, gpu) if gpu else ()),
        *_bad_quantization(request, flags),
        *(f"build: {text}" for text in _contradictions(request, resolution, series)),
    )
    if gpu is None:
        return []
    return [
        *_check_memory(request, flags, gpu),
        *_gpu_doubts(request, flags, series, gpu),
        *_doubts(request, flags),
    ]


def _beyond_the_gpu(
    request: EngineRequest, resolution: Resolution, series: Series, kind: GpuKind
) -> Iterator[str]:
    gpu, sm, flags = kind.name, kind.sm, resolution.flags
    formats = {f"build: {name} {value}": str(value) for name, value in flags.items()}
    if flags["fp8_rowwise_gemm_plugin"] != "disable":
        formats["build: fp8_rowwise_gemm_plugin"] = "fp8"
    if flags["use_fp8_context_fmha"] == resolution.given.get("use_fp8_context_fmha") == "enable":
        formats["build: use_fp8_context_fmha"] = "fp8"
    if quantization := request.quantization:
        formats[f"quantization: {quantization.method}"] = quantization.method
        formats[f"quantization: kv_cache {quantization.kv_cache}"] = str(quantization.kv_cache)
        if sm >= 100 and ("weight_only" in quantization.method or quantization.kv_cache == "int8"):
            yield f"quantization: TensorRT-LLM has no INT8 or INT4 kernels for the {gpu}. Use fp8."
    for setting, format_ in formats.items():
        if sm < _FIRST_SM.get(format_, 0):
            yield (
                f"{setting} needs {format_.upper()}, which the {gpu} (SM {sm}) lacks. Remove it, "
                f"quantize to int8_weight_only or int4_awq, or build for {_NEWER_GPUS[format_]}."
            )
    if sm >= 100 and series < (0, 17):
        yield f"toolchain: TensorRT-LLM 0.16 does not run on the {gpu}. Use 0.17 or later."
    if sm < 75:
        yield f"toolchain: TensorRT-LLM no longer runs on the {gpu} (SM {sm}). Use a newer GPU."
    elif sm < 80 and request.dtype == "bfloat16":
        yield f"dtype: the {gpu} (SM {sm}) has no bfloat16. Set `dtype: float16`."
    if "-MIG-" in gpu and request.tp_size * request.pp_size > 1:
        yield (
            f"toolchain: ranks on MIG slices, such as the {gpu}, cannot talk to each other. Use "
            "whole GPUs, or tp_size and pp_size 1."
        )
    if flags["user_buffer"] == "enable" and sm < 90 and series >= (0, 17):
        yield f"build: user_buffer needs an H100 or later, and the {gpu} is SM {sm}. Remove it."


def _bad_quantization(request: EngineRequest, flags: Flags) -> Iterator[str]:
    if not (quantization := request.quantization):
        return
    method, kv_cache = quantization.method, quantization.kv_cache
    if request.dtype == "float32":
        yield "quantization needs dtype float16 or bfloat16, not float32. Change `dtype`."
    if method == "int4_awq" and quantization.group_size not in (64, 128):
        yield f"quantization: group_size is {quantization.group_size}. AWQ takes 64 or 128."
    elif method == "int4_awq":
        yield from _split_groups(request, quantization.group_size)
    if kv_cache == "fp8" and "weight_only" in method:
        yield f"quantization: {method} cannot calibrate an fp8 KV cache. Use kv_cache int8."
    if kv_cache and (kv_cache, method) != ("fp8", "fp8"):
        if request.is_draft or flags["speculative_decoding_mode"] == EXTERNAL_DRAFT:
            yield (
                f"quantization: speculative decoding reuses the KV cache, which it cannot with "
                f"kv_cache {kv_cache} and {method}. Remove kv_cache."
            )
        elif flags["use_paged_context_fmha"] == "enable":
            yield (
                f"build: use_paged_context_fmha does not work with kv_cache {kv_cache} and "
                f"{method}. Remove one of them."
            )


def _split_groups(request: EngineRequest, group: int) -> Iterator[str]:
    """AWQ's groups run along each matrix's input, which TP splits for these two."""
    model, ranks = request.model, request.tp_size
    widths = {"MLP": model.intermediate_size, "attention": model.num_heads * model.head_size}
    for block, width in widths.items():
        if width // ranks % group:
            smaller = ", or group_size 64" if width // ranks % 64 == 0 else ""
            yield (
                f"quantization: each rank's {block} is {width} / {ranks} = {width // ranks} wide, "
                f"which is not a multiple of AWQ's group_size, {group}. Use another tp_size or "
                f"method{smaller}."
            )


def _contradictions(
    request: EngineRequest, resolution: Resolution, series: Series
) -> Iterator[str]:
    flags, given, architecture = resolution.flags, resolution.given, request.model.architecture
    on = {name for name, value in flags.items() if value == "enable" or value is True}
    mode, block = flags["speculative_decoding_mode"], flags["tokens_per_block"]
    for plugin in TYPED_PLUGINS:
        if flags[plugin] in (*DTYPE_BYTES, "int32") and flags[plugin] != request.dtype:
            yield (
                f"{plugin} is {flags[plugin]}, but the engine's dtype is {request.dtype}. Set it "
                "to auto, or change `dtype`."
            )
    if "gather_context_logits" in on and flags["max_draft_len"]:
        yield "gather_context_logits does not work with speculative decoding. Remove it."
    if "multiple_profiles" in on and "opt_num_tokens" in given:
        yield "multiple_profiles chooses its own token counts. Remove it or opt_num_tokens."
    if block & (block - 1):
        yield f"tokens_per_block is {block}. Use a power of two, such as 32 or 64."
    if "streamingllm" in on and (series >= (1, 2) or architecture != "LlamaForCausalLM"):
        yield "streamingllm works only for LlamaForCausalLM, and only before 1.2. Remove it."
    if "pp_reduce_scatter" in on and architecture != "MixtralForCausalLM":
        yield f"pp_reduce_scatter is for MixtralForCausalLM, not {architecture}. Remove it."
    if flags["kv_cache_type"] == "disabled" and flags["lora_target_modules"]:
        yield "LoRA crashes with kv_cache_type disabled. Remove it, or merge the adapters."
    if flags["kv_cache_type"] == "paged" and flags["gpt_attention_plugin"] == "disable":
        yield "a paged KV cache needs gpt_attention_plugin. Set it to auto."
    if mode and not flags["max_draft_len"] and mode not in _MODES_WITH_OWN_WEIGHTS:
        yield f"speculative_decoding_mode {mode} needs max_draft_len. Set it, or add `draft`."
    if mode in _MODES_WITH_OWN_WEIGHTS:
        yield f"speculative_decoding_mode {mode} needs extra heads. Speculate with `draft` instead."
    prompt = flags["max_input_len"] if "max_input_len" in given else 0
    if prompt > flags["max_num_tokens"] and "use_paged_context_fmha" not in on:
        yield (
            f"max_input_len is {prompt}, but no prompt can exceed max_num_tokens, "
            f"{flags['max_num_tokens']}, without chunked context. Raise max_num_tokens, "
            "or enable use_paged_context_fmha."
        )


def _check_memory(request: EngineRequest, flags: Flags, gpu: GpuKind) -> Iterator[str]:
    length = cached_tokens(request, flags["max_seq_len"])
    weights = rank_weight_bytes(request) / GIB
    cache = rank_kv_cache_bytes(request, length) / GIB * (flags["kv_cache_type"] != "disabled")
    room = gpu.memory_gib
    arithmetic = (
        f"Each GPU needs {weights:.1f} GiB for weights + {cache:.1f} GiB for the KV cache of one "
        f"sequence of {length:,} tokens = {weights + cache:.1f} GiB, and the {gpu.name} has "
        f"{room:g} GiB"
    )
    advice = "Lower max_seq_len, raise tp_size or pp_size, or quantize."
    # The size of an architecture that we do not convert is only a guess.
    if weights + cache > room and request.model.family:
        mistake(f"{arithmetic}. {advice}")
    elif weights + cache > 0.85 * room:
        yield f"{arithmetic}, which may leave too little for activations. {advice}"


def _gpu_doubts(
    request: EngineRequest, flags: Flags, series: Series, gpu: GpuKind
) -> Iterator[str]:
    if gpu.sm < 80:
        yield f"NVIDIA no longer supports TensorRT-LLM on the {gpu.name}; kernels may be missing."
    if series < (first := _FIRST_SERIES.get(gpu.sm, series)):
        yield f"TensorRT-LLM may lack kernels for the {gpu.name} before {first[0]}.{first[1]}."
    if flags["user_buffer"] == "enable" and gpu.sm < 90:
        yield f"user_buffer does not work on the {gpu.name}, though 0.16 does not say so."
    if request.quantization and request.quantization.method == "int4_awq" and gpu.sm >= 100:
        yield f"The builder may refuse INT4 on the {gpu.name}, after calibration. fp8 is safe."


def _doubts(request: EngineRequest, flags: Flags) -> Iterator[str]:
    model, quantization = request.model, request.quantization
    if model.head_size not in _ATTENTION_HEAD_SIZES and flags["gpt_attention_plugin"] != "disable":
        yield (
            f"The head size, {model.head_size}, is unusual and the build may reject it: "
            f"TensorRT-LLM's attention kernels cover {', '.join(map(str, _ATTENTION_HEAD_SIZES))}."
        )
    if flags["max_seq_len"] - flags["max_draft_len"] > context_length(model):
        yield (
            f"max_seq_len is {flags['max_seq_len'] - flags['max_draft_len']}, past the model's "
            f"context of {context_length(model)}. Answers there may be poor or fail validation."
        )
    if flags["remove_input_padding"] == "disable" or flags["kv_cache_type"] == "continuous":
        yield (
            "In-flight batching needs kv_cache_type paged and remove_input_padding enable. "
            "Without it the cpp, executor and triton runtimes may refuse the engine."
        )
    elif flags["max_num_tokens"] > 16384:
        yield (
            f"max_num_tokens is {flags['max_num_tokens']}. Above 16384 it rarely adds speed, takes "
            "memory from the KV cache, and may exceed TensorRT's largest tensor."
        )
    if flags["kv_cache_type"] == "disabled":
        yield "With kv_cache_type disabled the engine generates only one token for each request."
    if flags["max_input_len"] > flags["max_num_tokens"]:
        yield (
            f"Prompts longer than max_num_tokens, {flags['max_num_tokens']}, need chunked context: "
            "only triton takes them, with serving.chunked_context."
        )
    if quantization and quantization.calibrates and not quantization.calibration:
        yield (
            "quantization has no `calibration`, so the worker will download cnn_dailymail from "
            "the Hub. Give a file of prompts like those you will serve."
        )
    method = quantization and quantization.method
    for plugin in ("gemm_swiglu_plugin", "low_latency_gemm_swiglu_plugin"):
        if flags.get(plugin) == "fp8" and method != "fp8":
            yield f"{plugin} takes only FP8 weights. Remove it, or set `quantization: fp8`."
    if quantization and (width := model.intermediate_size // request.tp_size) % 64:
        yield (
            f"Each rank's MLP is {width} wide, and quantized kernels may need a multiple of 64. "
            "Try another tp_size if the conversion fails."
        )
