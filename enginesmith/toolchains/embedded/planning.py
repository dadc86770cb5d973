"""Which of trtllm-build's flags mean something here, and the limits that they give."""

from typing import Any

from enginesmith.engine.info import Limits, LoraCapacity
from enginesmith.lora.modules import BY_NAME
from enginesmith.mistakes import all_mistakes, mistake
from enginesmith.model.attention import context_length
from enginesmith.model.families import FAMILY_NAMES
from enginesmith.toolchains.embedded.config import FORMAT_VERSION
from enginesmith.toolchains.flags import (
    check_agreement,
    fit_lora,
    interpret_flags,
    note_changes,
    read_command,
    read_flags,
)
from enginesmith.toolchains.flags.table import EVERY_FLAG
from enginesmith.toolchains.interface import EnginePlan, EngineRequest

_DEFAULT_BATCH_SIZE = 8
_DEFAULT_SEQ_LEN = 512
_DEFAULT_NUM_TOKENS = 8192
_MEANINGFUL = {
    *Limits.model_fields,
    "max_draft_len",
    "lora_plugin",
    "lora_target_modules",
    "max_lora_rank",
}
_WHY_CHANGED = {
    "max_input_len": "a prompt must leave room for one new token",
    "max_num_tokens": "a full batch of full sequences has no more",
    "max_draft_len": "that is draft.tokens",
}


@all_mistakes()
def plan_engine(request: EngineRequest, device: str) -> EnginePlan:
    _check_model(request)
    context = context_length(request.model.max_positions, request.model.rope_scaling)
    flags, warnings = resolve_flags(
        request.flags, context, request.dtype, request.lora, request.draft_tokens
    )
    warnings += check_agreement(read_flags(request.flags), request)
    return EnginePlan(
        flags=flags | {"engine_format": FORMAT_VERSION},
        limits=Limits.model_validate(flags),
        command=_command({"gpu": device, **flags}),
        warnings=tuple(warnings),
    )


def resolve_flags(
    written: dict[str, Any] | str,
    context: int,
    dtype: str,
    lora: LoraCapacity | None = None,
    draft_tokens: int = 0,
) -> tuple[dict[str, Any], list[str]]:
    """The flags that shape the engine, with every default filled in, and warnings."""
    flags, warnings = read_command(written)
    if type(output := flags.get("max_output_len")) is int and "max_input_len" not in flags:
        # trtllm-build's default prompt length may leave no room in a small model's context.
        flags["max_input_len"] = max(1, min(EVERY_FLAG["max_input_len"].default, context - output))
    given, notes = interpret_flags(flags)
    warnings += notes
    if ignored := given.keys() - _MEANINGFUL:
        warnings.append(
            f"build: the torch toolchain has no use for {', '.join(sorted(ignored))}; left out."
        )
    flags = _limits(given, context).model_dump() | _lora_flags(given, lora, dtype)
    if draft_len := given.get("max_draft_len") or draft_tokens:
        if draft_len < draft_tokens:
            mistake(
                f"build: max_draft_len is {draft_len}, but the draft proposes "
                f"{draft_tokens} tokens. Raise it, or remove it to have it derived."
            )
        flags["max_draft_len"] = draft_len
    used = {name: value for name, value in given.items() if name in _MEANINGFUL}
    warnings += note_changes(
        used, {"max_draft_len": 0, "lora_plugin": "disable", **flags}, dtype, _WHY_CHANGED
    )
    return flags, warnings


def _check_model(request: EngineRequest) -> None:
    if request.quantization and request.quantization.calibrates:
        what = "a KV cache" if request.quantization.kv_cache else request.quantization.method
        mistake(
            f"The torch toolchain cannot quantize what needs calibration ({what}). "
            "Use int8_weight_only or int4_weight_only alone, or set `toolchain` to tensorrt_llm."
        )
    if request.model.family is None:
        mistake(
            f"The torch toolchain runs models of {FAMILY_NAMES}, and this "
            f"{request.model.architecture} is none of them. Set `toolchain` to tensorrt_llm."
        )


def _limits(given: dict[str, Any], context: int) -> Limits:
    asked_input = given.get("max_input_len", 0)
    default_seq = _DEFAULT_SEQ_LEN + (asked_input if asked_input >= _DEFAULT_SEQ_LEN else 0)
    seq = given.get("max_seq_len", min(context, default_seq))
    if not 2 <= seq <= context:
        mistake(
            f"build: max_seq_len is {seq}, but it must be from 2 to the model's context of "
            f"{context} tokens. Change max_seq_len, or max_input_len and max_output_len."
        )
    if asked_input > seq:
        mistake(
            f"build: max_input_len is {asked_input}, but a whole sequence may have only {seq} "
            f"tokens (max_seq_len; the model's context is {context}). Lower max_input_len."
        )
    batch = given.get("max_batch_size", _DEFAULT_BATCH_SIZE)
    longest_input = min(asked_input or seq, seq - 1)
    tokens = min(given.get("max_num_tokens", max(_DEFAULT_NUM_TOKENS, seq, batch)), batch * seq)
    if asked_input and longest_input > tokens:
        mistake(
            f"build: max_input_len is {asked_input}, but max_num_tokens allows prompts of only "
            f"{tokens} tokens. Raise max_num_tokens, or lower max_input_len."
        )
    if batch > tokens:
        mistake(
            f"build: a batch of {batch} takes {batch} tokens a step, but max_num_tokens is "
            f"{tokens}. Raise max_num_tokens, or lower max_batch_size."
        )
    return Limits(
        max_batch_size=batch,
        max_input_len=min(longest_input, tokens),
        max_seq_len=seq,
        max_num_tokens=tokens,
    )


def _lora_flags(given: dict[str, Any], needed: LoraCapacity | None, dtype: str) -> dict[str, Any]:
    lora = fit_lora(given, needed)
    if lora is None:
        return {}
    if unknown := sorted(set(lora.modules) - set(BY_NAME)):
        mistake(
            f"build: the torch toolchain has no LoRA module {', '.join(unknown)}. Choose "
            f"lora_target_modules from {', '.join(BY_NAME)}."
        )
    if given.get("lora_plugin", "auto") not in ("auto", dtype):
        mistake(
            f"build: lora_plugin is {given['lora_plugin']}, but the engine and its adapters are "
            f"{dtype}. Use auto."
        )
    return {
        "lora_plugin": dtype,
        "lora_target_modules": list(lora.modules),
        "max_lora_rank": lora.max_rank,
    }


def _command(flags: dict[str, Any]) -> tuple[str, ...]:
    words = ["python", "-m", "enginesmith.toolchains.embedded"]
    words += ["--checkpoint_dir", "CHECKPOINT_DIR", "--output_dir", "ENGINE_DIR"]
    for name, value in flags.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return tuple(words)
