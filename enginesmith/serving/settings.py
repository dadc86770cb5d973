"""The recipe's `serving` section, and what it asks of the engine."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from packaging.version import Version
from pydantic import Field, model_validator

from enginesmith.machine import Target
from enginesmith.mistakes import mistake
from enginesmith.serving.parameters import (
    LEFT_OUT,
    TRANSLATED,
    TritonParameters,
    read_template_call,
    translate,
)
from enginesmith.toolchains.flags import read_flags
from enginesmith.toolchains.interface import EnginePlan, EngineRequest
from enginesmith.values import MAX_ADAPTERS, Count

Fraction = Annotated[float, Field(gt=0, lt=1)]


class ServingSettings(TritonParameters):
    """How Triton serves a release."""

    streaming: bool = True
    """Makes the models decoupled: answers can stream, but `/infer` and unary gRPC are refused."""
    exclude_input_in_output: bool = True
    """Whether `text_output` leaves out the prompt. A request can override it."""
    cached_adapters: Annotated[Count, Field(le=16 * MAX_ADAPTERS)] | None = None
    """How many adapters the engine keeps loaded. Default: the release's, and at least 8."""
    python_instances: Annotated[Count, Field(le=256)] = 1
    """Processes of each Python model. One serves many requests at once, on one core."""

    kv_cache_fraction: Fraction | None = None
    """Each engine's share of free GPU memory. Default: 0.9, or 0.4 beside a draft."""
    kv_cache_max_tokens: Annotated[Count, Field(lt=2**31)] | None = None
    kv_cache_reuse: bool | None = None
    """Share the cache of common prefixes. Default: on only with a draft, which depends on it."""
    chunked_context: bool = False
    """Read long prompts in pieces, so that they may exceed `max_num_tokens`."""
    scheduler_policy: Literal["guaranteed_no_evict", "max_utilization"] = "guaranteed_no_evict"
    adapter_gpu_fraction: Fraction = 0.05
    """The LoRA cache's share of the GPU memory that remains free."""

    notes: tuple[str, ...] = ()
    """What became of each of Triton's own names. Reading the section fills this in."""

    _other_keys = (*TRANSLATED, *LEFT_OUT)

    @model_validator(mode="before")
    @classmethod
    def _tritons_names(cls, data: Any) -> Any:
        data = read_template_call(data) if isinstance(data, str) else data
        return translate(data) if isinstance(data, dict) else data

    def identity(self) -> dict[str, Any]:
        """What a key holds of these settings. Either name of a setting gives the same key."""
        unset = {name for name in TritonParameters.model_fields if getattr(self, name) is None}
        return self.model_dump(mode="json", exclude={"notes", *unset})

    def changed(self) -> list[str]:
        """The names of the settings that differ from their defaults."""
        return list(self.model_dump(exclude_defaults=True, exclude={"notes"}))

    def cache_fraction(self, with_draft: bool) -> float:
        """The share of free GPU memory that each engine's KV cache takes."""
        return self.kv_cache_fraction or (0.4 if with_draft else 0.9)


_BACKEND_ONLY = (
    "kv_cache_fraction",
    "kv_cache_max_tokens",
    "kv_cache_reuse",
    "chunked_context",
    "scheduler_policy",
    "adapter_gpu_fraction",
    *TritonParameters.model_fields,
)
_WITHOUT_STATIC_BATCHING = (0, 20)


def check_serving(
    settings: ServingSettings,
    request: EngineRequest,
    plan: EnginePlan,
    target: Target,
    *,
    has_draft: bool,
    has_tokenizer: bool,
) -> list[str]:
    """Refuse what Triton could not serve with the planned engine; return warnings."""
    warnings = list(settings.notes)
    if not has_tokenizer:
        warnings.append("The model has no tokenizer, so Triton will take only `prompt_token_ids`.")
    if request.lora is None and plan.flags.get("lora_plugin") in (None, "disable"):
        warnings += [
            f"serving.{name} has no effect: the engine takes no adapters."
            for name in settings.changed()
            if "adapter" in name or "lora" in name
        ]
    if target.toolchain == "tensorrt_llm":
        mistake(
            *_engine_misfits(settings, request, plan),
            *_cache_misfits(settings, plan, has_draft),
            *_static_batching_misfits(settings, request, target, has_draft),
        )
        return [*warnings, *_window_doubts(settings, request, plan)]
    if unused := [name for name in settings.changed() if name in _BACKEND_ONLY]:
        warnings.append(f"The torch toolchain ignores these serving options: {', '.join(unused)}.")
    return warnings


def _engine_misfits(
    settings: ServingSettings, request: EngineRequest, plan: EnginePlan
) -> Iterator[str]:
    def is_off(flag: str) -> bool:
        return flag in plan.flags and plan.flags[flag] in (None, False, "disable")

    if settings.batching_strategy != "v1":
        for flag in filter(is_off, ("gpt_attention_plugin", "remove_input_padding")):
            yield f"Triton's in-flight batching needs build.{flag}. Do not disable it."
        if (cache := str(plan.flags.get("kv_cache_type") or "paged").lower()) != "paged":
            yield (
                f"Triton's in-flight batching needs a paged KV cache, not {cache}. "
                "Set build.kv_cache_type to paged."
            )
    for option in ("kv_cache_reuse", "chunked_context"):
        if getattr(settings, option) and is_off("use_paged_context_fmha"):
            yield (
                f"serving.{option} needs paged context attention. "
                "Set build.use_paged_context_fmha to enable."
            )
    if settings.gpu_weights_percent not in (None, 1) and is_off("weight_streaming"):
        yield "serving.gpu_weights_percent needs build.weight_streaming. Add it."
    beams = plan.flags.get("max_beam_width", 1)
    if settings.decoding_mode not in (None, "auto") and (
        (settings.decoding_mode == "beam_search") != (beams > 1)
    ):
        yield (
            f"serving.decoding_mode is {settings.decoding_mode}, but build.max_beam_width is "
            f"{beams}. Remove decoding_mode to have it derived."
        )
    prompt, tokens = plan.limits.max_input_len, plan.limits.max_num_tokens
    stated = "max_input_len" in read_flags(request.flags)
    if stated and prompt > tokens and not settings.chunked_context:
        yield (
            f"build: max_input_len is {prompt}, but Triton takes no prompt over max_num_tokens, "
            f"{tokens}, without chunked context. Raise max_num_tokens, or set "
            "serving.chunked_context."
        )


def _cache_misfits(settings: ServingSettings, plan: EnginePlan, has_draft: bool) -> Iterator[str]:
    windows, length = settings.max_attention_window_size, plan.limits.max_seq_len
    cached = min(length, max(windows)) if windows else length
    if settings.kv_cache_max_tokens and settings.kv_cache_max_tokens < cached:
        limit = "max_seq_len" if cached == length else "max_attention_window_size"
        yield (
            f"serving.kv_cache_max_tokens ({settings.kv_cache_max_tokens}) is below {limit} "
            f"({cached}), so the backend would shorten long answers without saying so. Raise it, "
            "or lower build.max_seq_len."
        )
    if has_draft and (settings.kv_cache_fraction or 0) >= 0.5:
        yield (
            f"serving.kv_cache_fraction is {settings.kv_cache_fraction}, but the target and its "
            "draft share a GPU and each takes that much. Set it below 0.5."
        )
    if (has_draft or plan.flags.get("max_draft_len")) and settings.kv_cache_reuse is False:
        yield "A draft needs the KV cache reused. Remove serving.kv_cache_reuse."


def _static_batching_misfits(
    settings: ServingSettings, request: EngineRequest, target: Target, has_draft: bool
) -> Iterator[str]:
    if settings.batching_strategy != "v1":
        return
    if Version(target.version).release >= _WITHOUT_STATIC_BATCHING:
        yield f"serving.batching_strategy: TensorRT-LLM {target.version} has no v1. Remove it."
        return
    wanted = {
        "streaming": settings.streaming,
        "kv_cache_reuse": settings.kv_cache_reuse,
        "chunked_context": settings.chunked_context,
        "adapters": request.lora,
        "a draft": has_draft,
    }
    if names := [name for name, is_wanted in wanted.items() if is_wanted]:
        yield (
            f"serving.batching_strategy v1 does not work with {', '.join(names)}. Remove "
            "batching_strategy to batch in flight, or turn those off."
        )


def _window_doubts(
    settings: ServingSettings, request: EngineRequest, plan: EnginePlan
) -> Iterator[str]:
    if not (pattern := settings.max_attention_window_size):
        return
    length = plan.limits.max_seq_len
    for layer, own in enumerate(request.model.layer_windows or [None] * len(pattern)):
        served, own = min(pattern[layer % len(pattern)], length), min(own or length, length)
        if served != own:
            yield (
                f"serving.max_attention_window_size has Triton attend to {served} tokens where the "
                f"model attends to {own}. Answers past {min(served, own)} tokens will differ from "
                "the model's and may fail validation. Remove it, or lower build.max_seq_len."
            )
            return
