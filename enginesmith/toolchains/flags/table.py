"""The flags of trtllm-build in each supported version."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from enginesmith.values import MAX_BATCH_SIZE, MAX_DRAFT_TOKENS, MAX_TOKENS

Series = tuple[int, int]
"""A version's first two numbers."""
OLDEST: Series = (0, 16)
NEWEST: Series = (1, 2)


@dataclass(frozen=True)
class Flag:
    kind: Literal["number", "switch", "choice", "choices"]
    """A switch takes no value on the command line; `choices` takes several."""
    default: Any = None
    options: tuple[str, ...] = ()
    minimum: int = 1
    maximum: int = MAX_TOKENS
    touches_engine: bool = True


def _one_of(*options: str, default: str | None = None) -> Flag:
    return Flag("choice", default, options)


def _plugin(default: str, *more: str) -> Flag:
    dtypes = ("auto", "float16", "float32", "bfloat16", "int32", *more)
    return _one_of(*dtypes, "disable", default=default)


_INT32_MAX = 2**31 - 1
_SWITCH = Flag("switch", False)
_ON = _one_of("enable", "disable", default="enable")
_OFF = _one_of("enable", "disable", default="disable")
_FP8_PLUGIN = _one_of("fp8", "disable", default="disable")
_LOG_LEVELS = ("internal_error", "error", "warning", "info", "verbose", "debug")
_ATTENTION = ("qkv", "q", "k", "v", "dense")
_LORA_MODULES = (
    *(f"{prefix}_{part}" for prefix in ("attn", "cross_attn") for part in _ATTENTION),
    *(f"{p}_{part}" for p in ("mlp", "moe") for part in ("h_to_4h", "4h_to_h", "gate", "router")),
)

_IN_0_16 = {
    "max_batch_size": Flag("number", 2048, maximum=MAX_BATCH_SIZE),
    "max_input_len": Flag("number", 1024),
    "max_seq_len": Flag("number"),
    "max_beam_width": Flag("number", 1, maximum=1024),
    "max_num_tokens": Flag("number", 8192, maximum=_INT32_MAX),
    "opt_num_tokens": Flag("number", maximum=_INT32_MAX),
    "max_encoder_input_len": Flag("number", 1024),
    "max_prompt_embedding_table_size": Flag("number", 0, minimum=0),
    "max_draft_len": Flag("number", 0, minimum=0, maximum=MAX_DRAFT_TOKENS),
    "speculative_decoding_mode": _one_of(
        "draft_tokens_external", "lookahead_decoding", "medusa", "explicit_draft_tokens", "eagle"
    ),
    "kv_cache_type": _one_of("paged", "continuous", "disabled", default="paged"),
    "tokens_per_block": Flag("number", 64, maximum=1 << 16),
    "logits_dtype": _one_of("float16", "float32"),
    "gather_context_logits": _SWITCH,
    "gather_generation_logits": _SWITCH,
    "lora_plugin": _plugin("disable"),
    "lora_target_modules": Flag("choices", None, _LORA_MODULES),
    "max_lora_rank": Flag("number", 64, maximum=1 << 14),
    "lora_ckpt_source": _one_of("hf", "nemo", default="hf"),
    "gpt_attention_plugin": _plugin("auto"),
    "bert_attention_plugin": _plugin("auto"),
    "gemm_plugin": _plugin("disable", "fp8"),
    "fp8_rowwise_gemm_plugin": _plugin("disable"),
    "nccl_plugin": _plugin("auto"),
    "moe_plugin": _plugin("auto"),
    "mamba_conv1d_plugin": _plugin("auto"),
    "gemm_swiglu_plugin": _FP8_PLUGIN,
    "low_latency_gemm_plugin": _FP8_PLUGIN,
    "low_latency_gemm_swiglu_plugin": _FP8_PLUGIN,
    "context_fmha": _ON,
    "remove_input_padding": _ON,
    "paged_state": _ON,
    "use_fused_mlp": _ON,
    "use_paged_context_fmha": _OFF,
    "use_fp8_context_fmha": _OFF,
    "bert_context_fmha_fp32_acc": _OFF,
    "reduce_fusion": _OFF,
    "user_buffer": _OFF,
    "multiple_profiles": _OFF,
    "streamingllm": _OFF,
    "pp_reduce_scatter": _OFF,
    "weight_sparsity": _SWITCH,
    "weight_streaming": _SWITCH,
    "fast_build": _SWITCH,
    "enable_debug_output": _SWITCH,
    "profiling_verbosity": _one_of(
        "layer_names_only", "detailed", "none", default="layer_names_only"
    ),
    "gpus_per_node": Flag("number", 8, maximum=1024),
    "workers": Flag("number", 1, maximum=1024, touches_engine=False),
    "log_level": Flag("choice", "info", _LOG_LEVELS, touches_engine=False),
    "monitor_memory": replace(_SWITCH, touches_engine=False),
}

# What each version changes; None removes a flag. Workers check this against their own builder.
_CHANGES: dict[Series, dict[str, Flag | None]] = {
    (0, 17): {"gemm_plugin": _plugin("disable", "fp8", "nvfp4")},
    (0, 19): {
        "tokens_per_block": Flag("number", 32, maximum=1 << 16),
        "use_paged_context_fmha": _ON,
        "use_fp8_context_fmha": _ON,
        "dora_plugin": _OFF,
        "norm_quant_fusion": _OFF,
        "fuse_fp4_quant": _OFF,
        "gemm_allreduce_plugin": _one_of("float16", "bfloat16", "disable", default="disable"),
        "lora_target_modules": Flag("choices", None, (*_LORA_MODULES, "mlp_gate_up")),
    },
    (1, 2): {
        "gpus_per_node": None,
        "log_level": Flag("choice", "info", (*_LOG_LEVELS, "trace"), touches_engine=False),
    },
}

RENAMED = {
    "max_decoder_seq_len": "max_seq_len",
    "max_multimodal_len": "max_prompt_embedding_table_size",
    "use_gpt_attention_plugin": "gpt_attention_plugin",
    "use_gemm_plugin": "gemm_plugin",
    "use_lora_plugin": "lora_plugin",
    "enable_context_fmha": "context_fmha",
}
TRANSLATED = ("max_output_len", "paged_kv_cache", "gather_all_token_logits")

_FROM_MODEL = "the pipeline converts the checkpoint from `model`"
_TIMING_CACHE = "the pipeline keeps the timing cache in the store"
_REMOVED = (
    "builder_opt builder_force_num_profiles enable_xqa lookup_plugin identity_plugin "
    "attention_qk_half_accumulation use_context_fmha_for_generation use_inflight_batching "
    "parallel_build"
)
_QUANTIZATION_PLUGINS = (
    "weight_only_quant_matmul_plugin weight_only_groupwise_quant_matmul_plugin "
    "smooth_quant_gemm_plugin rmsnorm_quantization_plugin layernorm_quantization_plugin"
)

DROPPED = {
    "checkpoint_dir": _FROM_MODEL,
    "model_config": _FROM_MODEL,
    "model_dir": _FROM_MODEL,
    "output_dir": "engines go to the store, and `enginesmith fetch` gets them",
    "input_timing_cache": _TIMING_CACHE,
    "output_timing_cache": _TIMING_CACHE,
    "timing_cache": _TIMING_CACHE,
    "use_custom_all_reduce": "the runtime has chosen the all-reduce since 0.12",
    "multi_block_mode": "it is now a runtime option, serving.multi_block_mode",
    "context_fmha_fp32_acc": "it is now a runtime option, serving.enable_context_fmha_fp32_acc",
    "strongly_typed": "every engine is now strongly typed",
    "cluster_key": "only auto parallel reads it",
    "visualize_network": "the pipeline keeps no drawings of the network",
    **dict.fromkeys(_REMOVED.split(), "it was removed before 0.16"),
    **dict.fromkeys(_QUANTIZATION_PLUGINS.split(), "the builder sets it from `quantization`"),
}
"""Accepted and left out, with the reason."""

_LAYOUT = "set `tp_size` and `pp_size` at the top of the recipe"
STATED_ELSEWHERE = {
    "tp_size": "set `tp_size` at the top of the recipe",
    "pp_size": "set `pp_size` at the top of the recipe",
    "world_size": _LAYOUT,
    "auto_parallel": _LAYOUT,
    "dtype": "set `dtype` at the top of the recipe",
    "weight_only_precision": "set `quantization` in the recipe",
    "use_weight_only": "set `quantization` in the recipe",
    "lora_dir": "list the adapters under `adapters`",
}
"""Left out where the rest of the recipe says the same, and else refused, with what to do."""

REFUSED = {
    "build_config": "it would replace flags that the engine's key holds; write them in `build`",
    "model_cls_file": "the pipeline runs no model's own code",
    "model_cls_name": "the pipeline runs no model's own code",
    "dry_run": "it builds no engine; use `enginesmith plan`",
    "strip_plan": "an engine without weights can be neither validated nor served",
    "max_attention_window_size": "it belongs under `serving`",
    **dict.fromkeys(
        ("qformat", "int8_kv_cache", "fp8_kv_cache", "kv_cache_dtype", "enable_fp8"),
        "set `quantization` in the recipe",
    ),
}
"""Refused, with what to do instead."""


def flags_of(series: Series) -> dict[str, Flag]:
    merged: dict[str, Flag | None] = dict(_IN_0_16)
    for since, changes in _CHANGES.items():
        if since <= series:
            merged |= changes
    return {name: flag for name, flag in merged.items() if flag}


EVERY_FLAG = flags_of(OLDEST) | flags_of(NEWEST)
KNOWN_FLAGS = frozenset({*EVERY_FLAG, *RENAMED, *TRANSLATED, *DROPPED, *STATED_ELSEWHERE, *REFUSED})
