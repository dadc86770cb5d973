"""RoPE and sliding-window settings, read as transformers reads them."""

from typing import Any

from enginesmith.model.families import WindowRule
from enginesmith.model.fields import Fields

# The kinds that a checkpoint can carry, with the parameters that each must have.
ROPE_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
}
_YARN_NUMBERS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# transformers ignores `finetuned`, which the first YaRN models have.
_YARN_KEYS = {*_YARN_NUMBERS, "factor", "truncate", "finetuned"}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_COMMON_ROPE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH}
_MAX_YARN_FACTOR = 65536

Rope = tuple[float, dict[str, Any] | None]


def rope_type(scaling: dict[str, Any] | None) -> str:
    """The kind of RoPE scaling, under either of its keys."""
    return str((scaling or {}).get("rope_type") or (scaling or {}).get("type") or "default")


def context_length(max_positions: int, scaling: dict[str, Any] | None) -> int:
    """The tokens that a model takes, given its max_position_embeddings and its RoPE scaling.

    Linear scaling stretches the declared context, and llama3's is already counted in it. Configs
    with YaRN come in both forms.
    """
    if scaling and rope_type(scaling) == "linear":
        return int(max_positions * scaling["factor"])
    if scaling and rope_type(scaling) == "yarn":
        original = scaling.get(_ORIGINAL_LENGTH, max_positions)
        return max(max_positions, int(original * scaling["factor"]))
    return max_positions


def read_rope(config: Fields, max_positions: int) -> Rope:
    """The base and the scaling, from the keys of transformers 4 or those of 5."""
    names = [name for name in ("rope_scaling", "rope_parameters") if config.section(name).values]
    first, *others = (_read_rope(config, name, max_positions) for name in names or ["rope_scaling"])
    if any(other != first for other in others):
        raise config.refusal(
            "rope_parameters",
            "That disagrees with its rope_scaling and rope_theta, and versions of transformers "
            "choose differently. Put all the settings under rope_parameters.",
        )
    return first


def older_rope_keys(config: Fields) -> dict[str, Any]:
    """transformers 5's rope_parameters, as the top-level keys that 4 and TensorRT-LLM read."""
    section, local = config.section("rope_parameters"), {}
    if any(isinstance(value, dict) for value in section.values.values()):
        sliding = section.section("sliding_attention")
        if (
            section.values.keys() - {"full_attention", "sliding_attention"}
            or not section.get("full_attention")
            or rope_type(sliding.values) != "default"
        ):
            raise config.refusal(
                "rope_parameters",
                "TensorRT-LLM takes settings for full_attention, and only a base for "
                "sliding_attention, not settings for each kind of layer. Use another model.",
            )
        if sliding.get("rope_theta"):
            local = {"rope_local_base_freq": sliding.get("rope_theta")}
        section = section.section("full_attention")
    rope = dict(section.values)
    keys: dict[str, Any] = local | {
        name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope
    }
    kind = rope_type(rope)
    return keys if kind == "default" else keys | {"rope_scaling": rope | {"type": kind}}


def _read_rope(config: Fields, name: str, max_positions: int) -> Rope:
    rope = config.section(name)
    for fields in (config, rope):
        if fields.number("partial_rotary_factor", 1) != 1:
            raise fields.refusal(
                "partial_rotary_factor",
                "TensorRT-LLM rotates whole heads for this architecture. Use another model.",
            )
    kind = rope.text("rope_type", rope.get("type", "default"))
    if kind not in ROPE_SCALINGS:
        raise config.refusal(
            name,
            f"TensorRT-LLM is not known to compute {kind} scaling as transformers does; "
            "linear, dynamic, llama3 and yarn are supported. If it was added to lengthen the "
            "context, remove it and keep to the original length.",
        )
    own_keys = _YARN_KEYS if kind == "yarn" else set(ROPE_SCALINGS[kind])
    for key in sorted(rope.values.keys() - _COMMON_ROPE_KEYS - own_keys):
        raise rope.refusal(key, f"That is no setting of {kind} RoPE. Remove it, or set rope_type.")
    base = (rope if rope.get("rope_theta") is not None else config).number("rope_theta", 10000)
    if kind == "default":
        return base, None
    scaling: dict[str, Any] = {key: rope.number(key) for key in ROPE_SCALINGS[kind]}
    if kind in ("linear", "dynamic"):
        return base, {**scaling, "type": kind, "rope_type": kind}
    original = rope.count(_ORIGINAL_LENGTH, max_positions)
    if config.get(_ORIGINAL_LENGTH, original) != original:
        raise config.refusal(_ORIGINAL_LENGTH, f"{name} means {original}. Keep it only there.")
    if kind == "yarn":
        scaling = _read_yarn(rope, max_positions / original)
    elif scaling["high_freq_factor"] < scaling["low_freq_factor"]:
        raise rope.expected("high_freq_factor", "at least low_freq_factor")
    return base, {**scaling, _ORIGINAL_LENGTH: original, "rope_type": kind}


def _read_yarn(rope: Fields, default_factor: float) -> dict[str, Any]:
    """YaRN's factor, and those of its optional settings that have an effect."""
    scaling: dict[str, Any] = {key: rope.number(key) for key in _YARN_NUMBERS if rope.get(key)}
    if not {"mscale", "mscale_all_dim"} <= scaling.keys():  # transformers needs both
        scaling = {key: value for key, value in scaling.items() if "mscale" not in key}
    if "truncate" in rope.values and not rope.flag("truncate"):
        scaling["truncate"] = False
    factor = rope.number("factor", default_factor if "factor" in rope.values else None)
    if not 1 <= factor <= _MAX_YARN_FACTOR:
        raise rope.expected("factor", f"from 1 to {_MAX_YARN_FACTOR:,}")
    return {**scaling, "factor": factor, "type": "yarn"}


def read_windows(
    config: Fields, rule: WindowRule, layers: int, context: int
) -> tuple[int | None, ...]:
    """Each layer's attention window. Empty if none has a window shorter than the context."""
    if not config.get("sliding_window") or config.count("sliding_window") >= context:
        return ()
    if kinds := config.texts("layer_types"):
        if len(kinds) != layers:
            raise config.expected("layer_types", f"a kind of attention for each of {layers} layers")
        slides = [kind == "sliding_attention" for kind in kinds]
    else:
        slides = [rule(config, layer) for layer in range(layers)]
    window = config.count("sliding_window")
    return tuple(window if each else None for each in slides) if any(slides) else ()
