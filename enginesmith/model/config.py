"""Reads a model's config.json, and checks a dtype and a parallel layout against it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from enginesmith.errors import InputError, did_you_mean
from enginesmith.files import read_json
from enginesmith.model.attention import older_rope_keys, read_rope, read_windows
from enginesmith.model.families import BY_ARCHITECTURE, FAMILIES
from enginesmith.model.fields import Fields
from enginesmith.model.spec import ModelSpec
from enginesmith.values import DTYPE_BYTES, Dtype

MAX_LAYERS = 1024
MAX_HEADS = 4096

# Fields of related architectures that change the arithmetic, each with its harmless value.
_FOREIGN_FIELDS: dict[str, Any] = {
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "parallel_attn_mlp_res": False,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rotary_pct": 1,
    "scale_depth": None,
    "scale_emb": 1,
    "use_logn_attn": False,
    "use_mrope": False,
}

# How other architectures spell the sizes that plans and estimates need.
_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
    "vocab_size": ("padded_vocab_size",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
}
_WINDOW_IN_EVERY_LAYER = ("mixtral", "phi3", "phimoe", "starcoder2")


def read_model(folder: Path) -> ModelSpec:
    """Read config.json alone. Refuses arithmetic that a checkpoint would not reproduce."""
    if not (folder / "config.json").is_file():
        is_adapter = (folder / "adapter_config.json").exists()
        raise InputError(
            f"{folder} has no config.json. Give the folder of a Hugging Face model"
            + (": this one holds an adapter." if is_adapter else ".")
        )
    config = Fields(read_json(folder / "config.json"), "The model's config.json")
    if "pretrained_config" in config.values or "mapping" in config.values:
        raise InputError(
            f"{folder} holds a TensorRT-LLM checkpoint or engine. Give the Hugging Face model."
        )
    model_type = config.text("model_type")
    declared = config.texts("architectures")
    known = {name.lower() for name in BY_ARCHITECTURE}
    is_ours = model_type in FAMILIES and (not declared or declared[0].lower() in known)
    _refuse_remote_code(config, model_type)
    if quantization := config.section("quantization_config").values:
        raise InputError(
            f"The model's weights are already quantized ({quantization.get('quant_method')}, says "
            "its quantization_config), so neither a converter nor the reference reads them. Start "
            "from the unquantized model, and set `quantization` in a tensorrt_llm recipe."
        )
    if not is_ours:
        return _read_other(config, declared[0] if declared else model_type)
    return _read_family(config, model_type)


def _refuse_remote_code(config: Fields, model_type: str) -> None:
    if not config.section("auto_map").values.keys() - {"AutoTokenizer"}:
        return
    # Many repositories keep a copy of code that transformers has since taken in. Under one of our
    # families' names, though, it is a variant that transformers would silently take for the family.
    transformers = find_spec("transformers")
    folders = (transformers and transformers.submodule_search_locations) or ()
    built_in = {path.name for folder in folders for path in Path(folder).glob("models/*")}
    if model_type in FAMILIES or model_type.replace("-", "_") not in built_in:
        raise config.refusal(
            "auto_map",
            "The model is defined by its repository's code, which enginesmith never runs. If it "
            "computes exactly as an architecture built into transformers, remove auto_map.",
        )


def _read_family(config: Fields, model_type: str) -> ModelSpec:
    family = FAMILIES[model_type]
    config = Fields(family.defaults | config.values, config.origin)
    for name, harmless in _FOREIGN_FIELDS.items():
        if config.get(name, harmless) != harmless:
            raise config.refusal(
                name,
                f"That changes the arithmetic, and {family.architecture} does not apply it. "
                "Remove the field if it is a leftover; otherwise this model cannot be converted.",
            )
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.refusal("hidden_act", "Only silu is supported. Use another model.")
    for name in filter(config.flag, family.refused):
        raise config.refusal(name, f"{family.refused[name]} Use another model.")
    sizes = _read_sizes(config)
    if sizes["num_heads"] % sizes["num_kv_heads"]:
        raise config.expected("num_key_value_heads", f"a divisor of {sizes['num_heads']} heads")
    if sizes["head_size"] % 2:
        raise InputError(
            f"{config.origin} gives heads of size {sizes['head_size']}, but RoPE needs an even "
            "size. Correct hidden_size, num_attention_heads or head_dim."
        )
    rope_base, rope_scaling = read_rope(config, sizes["max_positions"])
    biased = {part for part, on in family.biases.items() if on is True or config.flag(str(on))}
    return ModelSpec(
        architecture=family.architecture,
        family=model_type,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        layer_windows=read_windows(config, family, sizes["num_layers"], sizes["max_positions"]),
        qkv_bias="qkv" in biased,
        dense_bias="dense" in biased,
        mlp_bias="mlp" in biased,
        qk_norm=family.qk_norm,
        **sizes,
    )


def _read_other(outer: Fields, architecture: str) -> ModelSpec:
    values = outer.values | outer.section("text_config").values
    values |= older_rope_keys(Fields(values, outer.origin))
    for name, spellings in _SPELLINGS.items():
        found = (values[key] for key in (name, *spellings) if values.get(key) is not None)
        values[name] = next(found, None)
    config = Fields({key: value for key, value in values.items() if value}, outer.origin)
    if "num_attention_heads" not in config.values:
        raise config.refusal(
            "num_attention_heads", "Add it. Models without attention are not supported."
        )
    config.values.setdefault("intermediate_size", 4 * config.count("hidden_size"))
    config.values.setdefault("max_position_embeddings", 2048)
    sizes, window = _read_sizes(config), 0
    if config.get("model_type") in _WINDOW_IN_EVERY_LAYER and config.get("sliding_window"):
        window = config.count("sliding_window")
    return ModelSpec(
        architecture=architecture,
        family=None,
        rope_base=config.number("rope_theta", 10000),
        rope_scaling=config.section("rope_scaling").values or None,
        layer_windows=(window,) * sizes["num_layers"]
        if 0 < window < sizes["max_positions"]
        else (),
        num_experts=config.count("num_experts") if config.get("num_experts") else 0,
        **sizes,
    )


def _read_sizes(config: Fields) -> dict[str, Any]:
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads", most=MAX_HEADS)
    dtype = config.text("dtype", "") or config.text("torch_dtype", "")
    return {
        "source_dtype": dtype.removeprefix("torch.") or None,
        "hidden_size": hidden,
        "intermediate_size": config.count("intermediate_size"),
        "num_layers": config.count("num_hidden_layers", most=MAX_LAYERS),
        "num_heads": heads,
        "num_kv_heads": config.count("num_key_value_heads", heads),
        "head_size": config.count("head_dim", hidden // heads),
        "vocab_size": config.count("vocab_size"),
        "max_positions": config.count("max_position_embeddings"),
        "tied_embeddings": config.flag("tie_word_embeddings"),
    }


def resolve_dtype(spec: ModelSpec, dtype: str) -> tuple[Dtype, list[str]]:
    """`auto` is the model's own dtype, except that float32 becomes float16."""
    if dtype == "auto":
        dtype = "bfloat16" if spec.source_dtype == "bfloat16" else "float16"
    if dtype not in DTYPE_BYTES:
        raise InputError(f"Unknown dtype '{dtype}'.{did_you_mean(dtype, [*DTYPE_BYTES, 'auto'])}")
    warnings = []
    if dtype == "float16" and spec.source_dtype != "float16":
        source = spec.source_dtype or "of no stated dtype"
        warnings.append(
            f"The model is {source}, and float16 holds nothing above 65,504. Weights are checked, "
            "but activations can still overflow; dtype bfloat16 avoids that."
        )
    elif dtype == "bfloat16" and spec.source_dtype == "float16":
        warnings.append("The model is float16, and bfloat16 drops 3 of each weight's 11 bits.")
    return cast(Dtype, dtype), warnings


def check_layout(spec: ModelSpec, tp_size: int, pp_size: int) -> None:
    """Refuse a split that would cut through a head or drop a layer; list the sizes that work."""
    if problem := _tp_problem(spec, tp_size):
        sizes = [str(size) for size in range(1, spec.num_heads + 1) if not _tp_problem(spec, size)]
        raise InputError(f"tp_size {tp_size} {problem}. Sizes that work: {', '.join(sizes)}.")
    layers = spec.num_layers
    if pp_size < 1 or layers % pp_size:
        sizes = [str(size) for size in range(1, layers + 1) if layers % size == 0]
        raise InputError(
            f"pp_size {pp_size} does not divide the model's {layers} layers. "
            f"Sizes that work: {', '.join(sizes)}."
        )


def _tp_problem(spec: ModelSpec, size: int) -> str | None:
    if size < 1 or spec.num_heads % size:
        return f"does not divide the model's {spec.num_heads} attention heads"
    if spec.num_kv_heads % size and size % spec.num_kv_heads:
        return f"is neither a divisor nor a multiple of the model's {spec.num_kv_heads} KV heads"
    if spec.intermediate_size % size:
        return f"does not divide the model's intermediate_size of {spec.intermediate_size}"
    return None
