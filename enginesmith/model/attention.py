"""RoPE and sliding-window settings, read as transformers reads them."""

from typing import Any

from enginesmith.model.families import Family
from enginesmith.model.fields import Fields

# The kinds that TensorRT-LLM computes as transformers does, with their parameters.
ROPE_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_COMMON_ROPE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH}

Rope = tuple[float, dict[str, Any] | None]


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
    rope = dict(config.section("rope_parameters").values)
    if any(isinstance(value, dict) for value in rope.values()):
        raise config.refusal(
            "rope_parameters",
            "TensorRT-LLM does not read settings for each kind of layer. Use the config.json that "
            "transformers 4 wrote for this model.",
        )
    keys: dict[str, Any] = {
        name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope
    }
    kind = rope.get("rope_type", rope.get("type", "default"))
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
            "linear, dynamic and llama3 are supported. If the scaling was added to lengthen the "
            "context, remove it and keep to the original length.",
        )
    for key in sorted(rope.values.keys() - _COMMON_ROPE_KEYS - set(ROPE_SCALINGS[kind])):
        raise rope.refusal(key, f"That is no setting of {kind} RoPE. Remove it, or set rope_type.")
    base = (rope if rope.get("rope_theta") is not None else config).number("rope_theta", 10000)
    if kind == "default":
        return base, None
    scaling: dict[str, Any] = {key: rope.number(key) for key in ROPE_SCALINGS[kind]}
    if kind != "llama3":
        return base, {**scaling, "type": kind, "rope_type": kind}
    if scaling["high_freq_factor"] < scaling["low_freq_factor"]:
        raise rope.expected("high_freq_factor", "at least low_freq_factor")
    original = rope.count(_ORIGINAL_LENGTH, max_positions)
    if config.get(_ORIGINAL_LENGTH, original) != original:
        raise config.refusal(_ORIGINAL_LENGTH, f"{name} means {original}. Keep it only there.")
    return base, {**scaling, _ORIGINAL_LENGTH: original, "rope_type": kind}


def read_windows(config: Fields, family: Family, layers: int, context: int) -> tuple[int, ...]:
    """Each layer's attention window, which all layers must share. Empty if there is none."""
    is_opt_in = family.windows == "from max_window_layers"
    is_off = family.windows != "every layer" and not config.get("use_sliding_window", not is_opt_in)
    if is_off or config.get("sliding_window") is None:
        return ()
    window = config.count("sliding_window")
    if window >= context:
        return ()
    if family.windows == "no layer":
        raise config.refusal(
            "sliding_window",
            f"{family.label} attends to the whole context. Remove the field or, if the model was "
            "trained with a window, set model_type to mistral.",
        )
    field, sliding = _sliding_layers(config, family, layers)
    if 0 < sliding < layers:
        raise config.refusal(
            field,
            f"That gives {sliding} of {layers} layers a window of {window} tokens, and an engine "
            f"has one window for all. Set max_position_embeddings to {window}, within which the "
            "window has no effect.",
        )
    return (window,) * sliding


def _sliding_layers(config: Fields, family: Family, layers: int) -> tuple[str, int]:
    if kinds := config.texts("layer_types"):
        if len(kinds) != layers or set(kinds) - {"full_attention", "sliding_attention"}:
            raise config.expected(
                "layer_types", f"full_attention or sliding_attention for each of {layers} layers"
            )
        return "layer_types", kinds.count("sliding_attention")
    if family.windows == "every layer" or config.get("max_window_layers") == 0:
        return "sliding_window", layers
    return "max_window_layers", max(0, layers - config.count("max_window_layers", 28))
