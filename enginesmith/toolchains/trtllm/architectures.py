"""The architectures that each version of TensorRT-LLM converts and builds, and with what.

Read from the source of 0.16, 0.20 and 1.1, and from the release notes between and after them.
Only text generators that are built into transformers are listed, since the gate needs a reference.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from enginesmith.errors import InputError
from enginesmith.model.attention import rope_type
from enginesmith.model.spec import ModelSpec
from enginesmith.toolchains.flags.table import OLDEST, Series
from enginesmith.toolchains.interface import EngineRequest


@dataclass(frozen=True)
class Support:
    """The versions in which a feature works."""

    since: Series | None = None
    """The first version that is known to have it."""
    perhaps_since: Series | None = None
    """From this version until `since`, the source that was read does not settle it."""


ALWAYS, NEVER, UNKNOWN = Support(OLDEST), Support(), Support(perhaps_since=OLDEST)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What TensorRT-LLM can do with one architecture. The defaults are Llama's."""

    engine: Support = ALWAYS
    """It has both an engine class and a converter from Hugging Face weights."""
    tp: Support = ALWAYS
    pp: Support = ALWAYS
    adapters: Support = ALWAYS
    weight_only: Support = ALWAYS
    int8_kv_cache: Support = ALWAYS
    """Together with weight-only quantization, which takes the architecture's own calibration."""
    awq: Support = ALWAYS
    fp8: Support = ALWAYS
    rope_scaling: Support = ALWAYS
    yarn: Support = Support((0, 20), perhaps_since=(0, 19))


_LLAMA = Architecture()
_GPT = Architecture(yarn=UNKNOWN)
_PLAIN = replace(_GPT, adapters=NEVER, int8_kv_cache=NEVER)
_UNTRIED = Architecture(int8_kv_cache=UNKNOWN, awq=UNKNOWN, fp8=UNKNOWN)
_GEMMA = replace(_PLAIN, pp=NEVER, adapters=Support((0, 19)), rope_scaling=NEVER)
_PHI_3 = replace(_PLAIN, pp=NEVER, adapters=ALWAYS, weight_only=NEVER)
_GRANITE = replace(_UNTRIED, engine=Support((0, 20), perhaps_since=(0, 17)))
_QWEN_3 = replace(_UNTRIED, engine=Support((1, 0)))

ARCHITECTURES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "MixtralForCausalLM": replace(_LLAMA, int8_kv_cache=UNKNOWN, awq=Support((0, 19))),
    "GraniteForCausalLM": _GRANITE,
    "GraniteMoeForCausalLM": _GRANITE,
    "Qwen2ForCausalLM": _LLAMA,
    "Qwen2MoeForCausalLM": _UNTRIED,
    "Qwen3ForCausalLM": _QWEN_3,
    "Qwen3MoeForCausalLM": _QWEN_3,
    "GemmaForCausalLM": _GEMMA,
    "Gemma2ForCausalLM": _GEMMA,
    "Gemma3ForCausalLM": replace(
        _GEMMA,
        engine=Support((0, 19)),
        awq=UNKNOWN,
        fp8=UNKNOWN,
        rope_scaling=Support(perhaps_since=(1, 2)),
    ),
    "PhiForCausalLM": replace(_PLAIN, pp=NEVER, adapters=Support((0, 19))),
    "Phi3ForCausalLM": replace(_PHI_3, tp=Support((1, 1), perhaps_since=(0, 21))),
    # These two need a later transformers than the earlier versions pin.
    "PhiMoEForCausalLM": replace(_PHI_3, engine=Support(perhaps_since=(0, 17))),
    "DeepseekV2ForCausalLM": replace(
        _PLAIN, engine=Support(perhaps_since=(1, 1)), weight_only=UNKNOWN, awq=UNKNOWN, fp8=UNKNOWN
    ),
    "CohereForCausalLM": replace(_PLAIN, awq=UNKNOWN, fp8=UNKNOWN),
    "FalconForCausalLM": _PLAIN,
    "GPTJForCausalLM": _PLAIN,
    "GPT2LMHeadModel": _GPT,
    "GPTBigCodeForCausalLM": _GPT,
    "Starcoder2ForCausalLM": _GPT,
    "NemotronForCausalLM": _GPT,
}
"""By the class name in a model's config.json."""

WITHOUT_CONVERTER = tuple(
    f"{name}ForCausalLM" for name in ("OPT", "Bloom", "GPTNeoX", "Mpt", "Dbrx", "RecurrentGemma")
)
"""These have an engine class, but only a script in upstream's examples converts them."""


def check_architecture(request: EngineRequest, series: Series) -> list[str]:
    """Refuse what this version cannot do with the model. Returns warnings of what it may not."""
    name, version = request.model.architecture, "TensorRT-LLM {}.{}".format(*series)
    if name not in ARCHITECTURES:
        raise InputError(f"{version} {_why_missing(name)}")
    refusals, warnings = list(_yarn_problems(request.model)), []
    for support, feature, way_out in _features(request, ARCHITECTURES[name]):
        if support.since and series >= support.since:
            continue
        later = "Use version {}.{} or later".format(*support.since) if support.since else ""
        advice = ", or ".join(filter(None, [later, way_out]))
        advice = advice[:1].upper() + advice[1:]
        if support.perhaps_since and series >= support.perhaps_since:
            warnings.append(
                f"{version} may not build {name}{feature}; its source leaves that open. If the "
                f"conversion or the validation fails: {advice}."
            )
        else:
            refusals.append(f"{version} cannot build {name}{feature}. {advice}.")
    if refusals:
        raise InputError("\n".join(refusals))
    return warnings


def window_notes(model: ModelSpec, max_seq_len: int) -> list[str]:
    """Return a warning if only some layers have a window that the engine's requests can cross."""
    crossed = [window for window in model.layer_windows if window and window < max_seq_len]
    if not crossed or model.sliding_window:
        return []
    return [
        f"{len(crossed)} of {model.num_layers} layers have an attention window of {min(crossed)} "
        "tokens, which an engine does not record. enginesmith's runtimes and Triton repository "
        "pass it on; a program of your own must set max_attention_window_size for each layer."
    ]


def _why_missing(name: str) -> str:
    reason = (
        f"has an engine class for {name}, but its package has no converter for it"
        if name.lower() in map(str.lower, WITHOUT_CONVERTER)
        else f"builds no text-generation engine from {name}"
    )
    known = ", ".join(each.removesuffix("ForCausalLM") for each in ARCHITECTURES)
    return f"{reason}. Use a model of one of these architectures: {known}."


def _features(request: EngineRequest, row: Architecture) -> Iterator[tuple[Support, str, str]]:
    """Yield what the request needs: its support, its description, and how to do without it."""
    yield row.engine, "", "use another model"
    quantization = request.quantization
    method = quantization.method if quantization else ""
    # ModelOpt splits what it quantizes, where the architecture's own converter does not.
    by_modelopt = method in ("int4_awq", "fp8")
    if request.tp_size > 1 and not by_modelopt:
        yield row.tp, f" at tp_size {request.tp_size}", "set tp_size to 1"
    if request.pp_size > 1:
        support = UNKNOWN if by_modelopt and row.pp == NEVER else row.pp
        yield support, f" at pp_size {request.pp_size}", "set pp_size to 1"
    if request.lora:
        yield row.adapters, " with adapters", "merge them into the model with PEFT"
    if method:
        support = {"int4_awq": row.awq, "fp8": row.fp8}.get(method, row.weight_only)
        yield support, f" with {method}", "choose another `quantization`"
    if quantization and quantization.kv_cache and not by_modelopt:
        yield row.int8_kv_cache, f" with {method} and a quantized KV cache", "remove kv_cache"
    if (kind := rope_type(request.model.rope_scaling)) != "default":
        support = row.yarn if kind == "yarn" and row.rope_scaling == ALWAYS else row.rope_scaling
        way_out = "remove the scaling from config.json if it was added to lengthen the context"
        yield support, f" with {kind} RoPE scaling", way_out


def _yarn_problems(model: ModelSpec) -> Iterator[str]:
    """Yield the settings of YaRN that transformers obeys and TensorRT-LLM reads differently."""
    if rope_type(model.rope_scaling) != "yarn":
        return
    scaling = model.rope_scaling or {}
    scales = scaling.get("mscale", 1), scaling.get("mscale_all_dim", 0)
    differing = {
        "attention_factor": scaling.get("attention_factor") is not None,
        "truncate": scaling.get("truncate") is False,
        "mscale or mscale_all_dim alone": not all(scales) and scales != (1, 0),
    }
    for setting in filter(differing.get, differing):
        yield (
            f"The model's YaRN scaling sets {setting}, which TensorRT-LLM does not apply as "
            "transformers does, so the engine would answer wrongly. Use the torch toolchain."
        )
