"""Works out the values that the builder will really use, so that equal engines get equal keys."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from enginesmith.mistakes import mistake
from enginesmith.model import attention
from enginesmith.model.spec import ModelSpec
from enginesmith.toolchains.flags import (
    check_agreement,
    fit_lora,
    interpret_flags,
    note_changes,
    read_command,
)
from enginesmith.toolchains.flags.table import Series, flags_of
from enginesmith.toolchains.interface import EngineRequest

Flags = dict[str, Any]

EXTERNAL_DRAFT = "draft_tokens_external"
SELF_CORRECTING_ATTENTION: Series = (0, 19)
"""From here on, the builder turns off the attention modes that cannot work instead of failing."""
_GATE_AND_UP = {"mlp_h_to_4h", "mlp_gate"}
_STATE_SPACE_MODELS = ("MambaForCausalLM", "RecurrentGemmaForCausalLM")
_WHY_CHANGED = {
    "max_input_len": "no prompt is longer than max_seq_len",
    "max_num_tokens": "the builder fits it to the batch size and lengths",
    "opt_num_tokens": "it needs packed input, and is at most max_num_tokens",
    "max_draft_len": "that is draft.tokens",
    "nccl_plugin": "the builder sets it from the number of ranks",
    "paged_state": "only state-space models have such a state",
    "use_fused_mlp": "trtllm-build accepts it and fuses the MLP all the same",
    "reduce_fusion": "it needs tp_size above 1 and a Llama model",
    "user_buffer": "it needs reduce_fusion",
    "use_paged_context_fmha": "it needs context_fmha, and a KV cache that is not INT8",
    "use_fp8_context_fmha": "it follows FP8 quantization and its KV cache",
    "lora_ckpt_source": "adapters are always PEFT's",
}


@dataclass(frozen=True)
class Resolution:
    given: Flags
    """What the recipe says, in current spellings."""
    flags: Flags
    """Every flag that touches the engine, as the builder leaves it."""
    notes: list[str]


def resolve(request: EngineRequest, series: Series) -> Resolution:
    table = flags_of(series)
    written, notes = read_command(request.flags)
    given, more = interpret_flags(written, table)
    notes += [*more, *check_agreement(written, request)]
    flags = {name: given.get(name, f.default) for name, f in table.items() if f.touches_engine}
    _resolve_lora(flags, given, request)
    _resolve_speculation(flags, given, request, notes)
    _resolve_sizes(flags, request.model)
    _resolve_plugins(flags, request, series)
    _resolve_attention(flags, request, series)
    _fit_longest_prompt(flags, given, notes)
    built = as_builder_input(flags) | {
        n: v for n, v in given.items() if not table[n].touches_engine
    }
    notes += note_changes(given, built, request.dtype, _WHY_CHANGED)
    return Resolution(given, flags, notes)


def context_length(model: ModelSpec) -> int:
    """Return the model's context after RoPE scaling, which is the default of max_seq_len."""
    scaling = model.rope_scaling or {}
    if attention.rope_type(scaling) in ("su", "longrope", "llama3", "yarn"):
        return attention.context_length(model.max_positions, scaling)
    factor = float(scaling.get("factor") or 1)  # the builder applies any other kind's
    return math.ceil(model.max_positions * factor)


def as_builder_input(flags: Mapping[str, Any]) -> Flags:
    """Values that the builder turns into `flags`: it adds the draft's length by itself."""
    return {**flags, "max_seq_len": flags["max_seq_len"] - flags["max_draft_len"]}


def _resolve_lora(flags: Flags, given: Flags, request: EngineRequest) -> None:
    if room := fit_lora(given, request.lora):
        flags["lora_plugin"] = given.get("lora_plugin", "auto")
        # The fused MLP applies neither of these unless both are enabled.
        pair = _GATE_AND_UP if _GATE_AND_UP.intersection(room.modules) else set()
        gated = request.model.family is not None or "mlp_gate" in room.modules
        flags["lora_target_modules"] = sorted({*room.modules, *(pair if gated else ())})
        flags["max_lora_rank"] = room.max_rank
    else:
        flags.update(lora_plugin="disable", lora_target_modules=None, max_lora_rank=None)
    del flags["lora_ckpt_source"]  # it only describes lora_dir, which is never passed


def _resolve_speculation(
    flags: Flags, given: Flags, request: EngineRequest, notes: list[str]
) -> None:
    needed: Flags = {}
    if request.draft_tokens:
        needed["speculative_decoding_mode"] = EXTERNAL_DRAFT
        flags["max_draft_len"] = given.get("max_draft_len") or request.draft_tokens
        if flags["max_draft_len"] < request.draft_tokens:
            mistake(
                f"build: max_draft_len is {flags['max_draft_len']}, but draft.tokens is "
                f"{request.draft_tokens}. Raise it, or remove it to have it derived."
            )
    elif flags["max_draft_len"] and not flags["speculative_decoding_mode"]:
        flags["speculative_decoding_mode"] = EXTERNAL_DRAFT
        notes.append(
            f"build: max_draft_len alone is an old spelling; adding speculative_decoding_mode "
            f"{EXTERNAL_DRAFT}, without which the engine would take no draft."
        )
    if needed or request.is_draft or flags["speculative_decoding_mode"] == EXTERNAL_DRAFT:
        # Each round sends the whole sequence again, so both engines must reuse their KV cache.
        needed["kv_cache_type"] = "paged"
        needed |= dict.fromkeys(
            ("remove_input_padding", "context_fmha", "use_paged_context_fmha"), "enable"
        )
    for name, value in needed.items():
        if given.get(name, value) != value:
            mistake(
                f"build: speculative decoding needs {name} {value}, not {given[name]}. Remove it."
            )
    flags.update(needed)


def _resolve_sizes(flags: Flags, model: ModelSpec) -> None:
    batch, draft = flags["max_batch_size"], flags["max_draft_len"]
    length = flags["max_seq_len"] or context_length(model)
    prompt = min(flags["max_input_len"], length)
    if flags["remove_input_padding"] == "enable":
        optimal = flags["opt_num_tokens"]
        if optimal is None and flags["multiple_profiles"] == "disable":
            optimal = min(batch * flags["max_beam_width"], flags["max_num_tokens"])
        fewest = flags["tokens_per_block"] if flags["context_fmha"] == "enable" else prompt
        tokens = max(min(flags["max_num_tokens"], length * batch), fewest)
        optimal = optimal and min(optimal, tokens)
    else:
        tokens, optimal = length * batch, None
    flags.update(
        max_seq_len=length + draft,
        max_input_len=prompt,
        max_num_tokens=max(tokens, batch * (draft + 1)) if draft else tokens,
        opt_num_tokens=optimal,
    )


def _fit_longest_prompt(flags: Flags, given: Flags, notes: list[str]) -> None:
    """Commands from before max_num_tokens had a fixed default state only the prompt's length."""
    prompt, tokens = flags["max_input_len"], flags["max_num_tokens"]
    is_cut = prompt > tokens and flags["use_paged_context_fmha"] == "disable"
    if is_cut and "max_input_len" in given and "max_num_tokens" not in given:
        flags["max_num_tokens"] = prompt
        notes.append(
            f"build: max_num_tokens is raised from {tokens} to max_input_len, {prompt}, because "
            "no prompt can exceed it without chunked context."
        )


def _resolve_plugins(flags: Flags, request: EngineRequest, series: Series) -> None:
    flags.update({name: request.dtype for name, value in flags.items() if value == "auto"})
    flags["logits_dtype"] = flags["logits_dtype"] or "float32"
    flags["use_fused_mlp"] = "enable"  # the command's value never reaches the builder's config
    del flags["nccl_plugin"]  # the builder sets it from the number of ranks
    if request.model.architecture not in _STATE_SPACE_MODELS:
        del flags["paged_state"]
    fusable = ["LlamaForCausalLM", *(["Gemma2ForCausalLM"] if series >= (0, 19) else [])]
    if request.tp_size == 1 or request.model.architecture not in fusable:
        flags["reduce_fusion"] = "disable"
    if flags["reduce_fusion"] == "disable":
        flags["user_buffer"] = "disable"


def _resolve_attention(flags: Flags, request: EngineRequest, series: Series) -> None:
    method = request.quantization and request.quantization.method
    kv_cache = request.quantization and request.quantization.kv_cache
    paged = flags["use_paged_context_fmha"] == "enable"
    fp8 = flags["use_fp8_context_fmha"] == "enable" or (paged and kv_cache == "fp8")
    if series >= SELF_CORRECTING_ATTENTION:
        fused = flags["context_fmha"] == "enable"
        fp8 = fp8 and fused and method == "fp8" and (kv_cache == "fp8" or not paged)
        paged = paged and fused and (not kv_cache or (kv_cache, method) == ("fp8", "fp8"))
    flags["use_paged_context_fmha"] = "enable" if paged else "disable"
    flags["use_fp8_context_fmha"] = "enable" if fp8 else "disable"
