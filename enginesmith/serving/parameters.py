"""Triton's own parameter names, as people have them in their `fill_template.py` calls."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from enginesmith.toolchains.flags.syntax import fill_variables, read_variables
from enginesmith.values import Count, OneOrMore, Section, Tokens

Amount = Annotated[int, Field(ge=0, lt=2**31)]
Bytes = Annotated[int, Field(ge=0, le=2**46)]
Strategy = Literal["inflight_fused_batching", "inflight_batching", "v1"]


class TritonParameters(Section):
    """The settings that a recipe gives by Triton's name. Unset, the pipeline chooses."""

    max_queue_delay_microseconds: Amount | None = None
    max_queue_size: Amount | None = None
    batching_strategy: Annotated[Strategy, BeforeValidator(lambda s: str(s).lower())] | None = None
    max_attention_window_size: Annotated[OneOrMore[Tokens], Field(min_length=1)] | None = None
    """One window, or a pattern of them that repeats over the layers."""
    sink_token_length: Amount | None = None
    decoding_mode: Literal["auto", "top_k", "top_p", "top_k_top_p", "beam_search"] | None = None
    kv_cache_host_memory_bytes: Bytes | None = None
    kv_cache_onboard_blocks: bool | None = None
    lora_cache_host_memory_bytes: Bytes | None = None
    lora_cache_optimal_adapter_size: Annotated[Count, Field(le=4096)] | None = None
    multi_block_mode: bool | None = None
    enable_context_fmha_fp32_acc: bool | None = None
    enable_trt_overlap: bool | None = None
    cuda_graph_mode: bool | None = None
    cuda_graph_cache_size: Amount | None = None
    gpu_weights_percent: Annotated[float, Field(ge=0, le=1)] | None = None
    cancellation_check_period_ms: Amount | None = None
    stats_check_period_ms: Amount | None = None
    iter_stats_max_iterations: Amount | None = None
    request_stats_max_iterations: Amount | None = None

    def stated_parameters(self) -> dict[str, Any]:
        """The entries that these settings add to the engine's `parameters` in config.pbtxt."""
        names = set(TritonParameters.model_fields) - set(_QUEUE_SETTINGS)
        stated = self.model_dump(include=names, exclude_none=True)
        if strategy := stated.pop("batching_strategy", None):
            stated["gpt_model_type"] = strategy
        if windows := self.max_attention_window_size:
            stated["max_attention_window_size"] = ",".join(map(str, windows))
        return stated


_QUEUE_SETTINGS = ("max_queue_delay_microseconds", "max_queue_size")

TRANSLATED = {
    "decoupled_mode": "streaming",
    "kv_cache_free_gpu_mem_fraction": "kv_cache_fraction",
    "kv_cache_free_gpu_memory_fraction": "kv_cache_fraction",
    "max_tokens_in_paged_kv_cache": "kv_cache_max_tokens",
    "enable_kv_cache_reuse": "kv_cache_reuse",
    "enable_chunked_context": "chunked_context",
    "batch_scheduler_policy": "scheduler_policy",
    "lora_cache_gpu_memory_fraction": "adapter_gpu_fraction",
    "gpt_model_type": "batching_strategy",
    "preprocessing_instance_count": "python_instances",
    "postprocessing_instance_count": "python_instances",
    "bls_instance_count": "python_instances",
}
"""Triton's name for a setting, and the recipe's."""

_REASONS = {
    "the release holds its own engine, tokenizer and adapters": (
        "engine_dir gpt_model_path tokenizer_dir tokenizer_type lora_prefetch_dir"
    ),
    "it follows the engine, so set it under `build`": (
        "triton_max_batch_size max_batch_size max_beam_width lora_cache_max_adapter_size"
    ),
    "it follows the engine and its toolchain": (
        "triton_backend logits_datatype executor_worker_path FORCE_CPU_ONLY_INPUT_TENSORS"
    ),
    "the pipeline names the models; speculate with `draft`": (
        "tensorrt_llm_model_name tensorrt_llm_draft_model_name"
    ),
    "prompts always get the tokenizer's special tokens, and answers never show them": (
        "add_special_tokens skip_special_tokens"
    ),
    "streamed text is always decoded with the tokens before it": "accumulate_tokens",
    "log-probabilities are never normalized": "normalize_log_probs",
    "`enginesmith serve` places the ranks; choose GPUs with CUDA_VISIBLE_DEVICES": (
        "gpu_device_ids participant_ids num_nodes"
    ),
    "the pipeline serves no encoder or images": (
        "encoder_engine_dir encoder_model_path encoder_input_features_data_type "
        "cross_kv_cache_fraction max_num_images multimodal_model_path multimodal_encoders_name "
        "visual_model_path prompt_embedding_table_data_type"
    ),
    "the pipeline speculates only with a draft's tokens": (
        "medusa_choices eagle_choices lookahead_window_size lookahead_ngram_size "
        "lookahead_verification_set_size speculative_decoding_fast_logits"
    ),
    "the pipeline sets up no guided decoding": (
        "guided_decoding_backend xgrammar_tokenizer_info_path"
    ),
}
LEFT_OUT = {name: reason for reason, names in _REASONS.items() for name in names.split()}
"""Triton's parameters that are accepted and not used, with the reason."""

# A value runs to the next name, because a list of windows or GPUs has commas of its own.
_PAIR = re.compile(r"(?<![^\s,\"'])([A-Za-z_][\w]*): ?((?:[^\s,\"'\\]|,(?=\d))*)")


def read_template_call(text: str) -> dict[str, str]:
    """The `name:value,name:value` pairs of one or more pasted `fill_template.py` calls."""
    pairs: dict[str, str] = {}
    text = re.sub(r"(^|\s)#.*", "", text)
    variables = read_variables(re.sub(r"[\"']", "", text).split())
    for name, written in _PAIR.findall(text):
        value = fill_variables(written, variables)
        if pairs.setdefault(name, value) != value and name not in LEFT_OUT:
            raise ValueError(f"{name} is given twice, as {pairs[name]} and as {value}. Keep one.")
    if not pairs:
        raise ValueError("expected a mapping, or fill_template.py's `name:value,name:value`.")
    return {name: value for name, value in pairs.items() if value}


def translate(written: dict[str, Any]) -> dict[str, Any]:
    """A `serving` section in the recipe's names, with a note on each of Triton's that it had."""
    settings = {k: v for k, v in written.items() if k not in TRANSLATED and k not in LEFT_OUT}
    notes = []
    for name, value in written.items():
        if name in LEFT_OUT:
            notes.append(f"serving: {name} is left out: {LEFT_OUT[name]}.")
        elif ours := TRANSLATED.get(name):
            known = settings.setdefault(ours, value)
            note = f"serving: {name} is taken as {ours}"
            if str(known).lower() == str(value).lower():
                notes.append(f"{note}.")
            elif name.endswith("_count") and ours not in written and f"{known}{value}".isdecimal():
                settings[ours] = max(int(known), int(value))
                notes.append(f"{note}, which is one number for all models: the largest.")
            else:
                raise ValueError(
                    f"{name} is Triton's name for {ours}, and they are given as {value} and "
                    f"{known}. Keep one."
                )
    return settings | {"notes": notes} if notes else settings
