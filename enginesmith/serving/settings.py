"""The recipe's `serving` section, and what it asks of the engine."""

from typing import Annotated, Literal

from pydantic import Field

from enginesmith.errors import InputError
from enginesmith.machine import Target
from enginesmith.toolchains.flags import read_flags
from enginesmith.toolchains.interface import EnginePlan, EngineRequest
from enginesmith.values import Count, Section

Fraction = Annotated[float, Field(gt=0, lt=1)]


class ServingSettings(Section):
    streaming: bool = True
    """Makes the models decoupled: answers can stream, but `/infer` and unary gRPC are refused."""
    exclude_input_in_output: bool = True
    """Whether `text_output` leaves out the prompt. A request can override it."""
    cached_adapters: Count | None = None
    """How many adapters the engine keeps loaded. Default: the release's, and at least 8."""
    python_instances: Count = 1
    """Processes of each Python model. One serves many requests at once, on one core."""

    kv_cache_fraction: Fraction | None = None
    """Each engine's share of free GPU memory. Default: 0.9, or 0.4 beside a draft."""
    kv_cache_max_tokens: Count | None = None
    kv_cache_reuse: bool | None = None
    """Share the cache of common prefixes. Default: on only with a draft, which depends on it."""
    chunked_context: bool = False
    """Read long prompts in pieces, so that they may exceed `max_num_tokens`."""
    scheduler_policy: Literal["guaranteed_no_evict", "max_utilization"] = "guaranteed_no_evict"
    adapter_gpu_fraction: Fraction = 0.05
    """The LoRA cache's share of the GPU memory that remains free."""


_BACKEND_ONLY = (
    "kv_cache_fraction",
    "kv_cache_max_tokens",
    "kv_cache_reuse",
    "chunked_context",
    "scheduler_policy",
    "adapter_gpu_fraction",
)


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
    warnings = []
    if not has_tokenizer:
        warnings.append("The model has no tokenizer, so Triton will take only `prompt_token_ids`.")
    if settings.cached_adapters and request.lora is None and not plan.flags.get("lora_plugin"):
        warnings.append("serving.cached_adapters has no effect: the engine takes no adapters.")
    if target.toolchain == "tensorrt_llm":
        _check_backend(settings, plan, has_draft)
        _check_long_prompts(settings, request, plan)
        return warnings
    defaults = ServingSettings()
    unused = [name for name in _BACKEND_ONLY if getattr(settings, name) != getattr(defaults, name)]
    if unused:
        warnings.append(f"The torch toolchain ignores these serving options: {', '.join(unused)}.")
    return warnings


def _check_backend(settings: ServingSettings, plan: EnginePlan, has_draft: bool) -> None:
    def is_off(flag: str) -> bool:
        return flag in plan.flags and plan.flags[flag] in (None, False, "disable")

    for flag in ("gpt_attention_plugin", "remove_input_padding"):
        if is_off(flag):
            raise InputError(f"Triton's in-flight batching needs build.{flag}. Do not disable it.")
    if (cache := str(plan.flags.get("kv_cache_type") or "paged").lower()) != "paged":
        raise InputError(
            f"Triton's in-flight batching needs a paged KV cache, not {cache}. "
            "Set build.kv_cache_type to paged."
        )
    for option in ("kv_cache_reuse", "chunked_context"):
        if getattr(settings, option) and is_off("use_paged_context_fmha"):
            raise InputError(
                f"serving.{option} needs paged context attention. "
                "Set build.use_paged_context_fmha to enable."
            )
    if settings.kv_cache_max_tokens and settings.kv_cache_max_tokens < plan.limits.max_seq_len:
        raise InputError(
            f"serving.kv_cache_max_tokens ({settings.kv_cache_max_tokens}) is below max_seq_len "
            f"({plan.limits.max_seq_len}), so the backend would shorten long answers without "
            "saying so. Raise it, or lower build.max_seq_len."
        )
    if has_draft and (settings.kv_cache_fraction or 0) >= 0.5:
        raise InputError(
            f"serving.kv_cache_fraction is {settings.kv_cache_fraction}, but the target and its "
            "draft share a GPU and each takes that much. Set it below 0.5."
        )
    if (has_draft or plan.flags.get("max_draft_len")) and settings.kv_cache_reuse is False:
        raise InputError("A draft needs the KV cache reused. Remove serving.kv_cache_reuse.")


def _check_long_prompts(
    settings: ServingSettings, request: EngineRequest, plan: EnginePlan
) -> None:
    prompt, tokens = plan.limits.max_input_len, plan.limits.max_num_tokens
    stated = "max_input_len" in read_flags(request.flags)
    if stated and prompt > tokens and not settings.chunked_context:
        raise InputError(
            f"build: max_input_len is {prompt}, but Triton takes no prompt over max_num_tokens, "
            f"{tokens}, without chunked context. Raise max_num_tokens, or set "
            "serving.chunked_context."
        )
