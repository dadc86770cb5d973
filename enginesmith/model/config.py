"""Reads a model's config.json, and checks a dtype and a parallel layout against it."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from enginesmith.errors import InputError, did_you_mean
from enginesmith.files import read_json
from enginesmith.model.attention import context_length, read_rope, read_windows
from enginesmith.model.families import FAMILIES, Family, every_layer, no_layer
from enginesmith.model.fields import Fields
from enginesmith.model.other_families import OTHER_FAMILIES, OtherFamily
from enginesmith.model.sizes import read_experts, read_sizes, under_usual_names
from enginesmith.model.spec import ModelSpec
from enginesmith.model.weights import MODEL_FILES, START_UNQUANTIZED
from enginesmith.values import DTYPE_BYTES, Dtype

_ORIGINAL_LENGTH = "original_max_position_embeddings"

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
    _refuse_remote_code(config, model_type)
    if quantization := config.section("quantization_config").values:
        raise InputError(
            f"The model's weights are already quantized ({quantization.get('quant_method')}, says "
            f"its quantization_config), {START_UNQUANTIZED} If the weights are 16-bit, as after "
            "merging a QLoRA adapter, remove quantization_config from config.json."
        )
    if config.get("transformers_weights", MODEL_FILES[0]) not in MODEL_FILES:
        raise config.refusal(
            "transformers_weights", f"Rename that file to {MODEL_FILES[0]}, and remove the field."
        )
    # Trainers save the name of the class that they wrapped the model in.
    declared = next(iter(config.texts("architectures")), "").removeprefix("FSDP")
    if (family := FAMILIES.get(model_type)) and _generates_text(declared, family):
        return _read_family(config, model_type)
    return _read_other(config, declared)


def _generates_text(declared: str, family: Family) -> bool:
    """transformers goes by model_type, so the declared class only rules out another task's head."""
    bare = family.architecture.replace("ForCausalLM", "Model")
    return declared in ("", bare) or declared.lower().endswith("forcausallm")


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
    sizes = read_sizes(config)
    if sizes["num_heads"] % sizes["num_kv_heads"]:
        raise config.expected("num_key_value_heads", f"a divisor of {sizes['num_heads']} heads")
    if sizes["head_size"] % 2:
        raise InputError(
            f"{config.origin} gives heads of size {sizes['head_size']}, but RoPE needs an even "
            "size. Correct hidden_size, num_attention_heads or head_dim."
        )
    rope_base, rope_scaling = read_rope(config, sizes["max_positions"])
    context = context_length(sizes["max_positions"], rope_scaling)
    biased = {part for part, on in family.biases.items() if on is True or config.flag(str(on))}
    return ModelSpec(
        architecture=family.architecture,
        family=model_type,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        layer_windows=_family_windows(config, family, sizes["num_layers"], context),
        qkv_bias="qkv" in biased,
        dense_bias="dense" in biased,
        mlp_bias="mlp" in biased,
        qk_norm=family.qk_norm,
        **sizes,
    )


def _family_windows(
    config: Fields, family: Family, layers: int, context: int
) -> tuple[int | None, ...]:
    if set(config.texts("layer_types")) - {"full_attention", "sliding_attention"}:
        raise config.expected("layer_types", "full_attention or sliding_attention for each layer")
    if family.windows is not every_layer and not config.get(
        "use_sliding_window", family.windows is no_layer
    ):
        return ()
    if family.windows is no_layer and read_windows(config, every_layer, layers, context):
        raise config.refusal(
            "sliding_window",
            f"{family.label} attends to the whole context. Remove the field or, if the model was "
            "trained with a window, set model_type to mistral.",
        )
    return read_windows(config, family.windows, layers, context)


def _read_other(outer: Fields, declared: str) -> ModelSpec:
    """Read the sizes of a model that only TensorRT-LLM's own converter can take."""
    stated = Fields(outer.values | outer.section("text_config").values, outer.origin)
    family = OTHER_FAMILIES.get(stated.text("model_type"), OtherFamily())
    config = under_usual_names(stated, family)
    sizes = read_sizes(config)
    layers, context = sizes["num_layers"], sizes["max_positions"]
    scaling = config.section("rope_scaling").values
    if scaling and config.get(_ORIGINAL_LENGTH):  # Phi-3 keeps it outside
        scaling = scaling | {_ORIGINAL_LENGTH: config.count(_ORIGINAL_LENGTH)}
    has_windows = config.get("use_sliding_window", True)
    if family.architecture and (
        not declared or declared.lower().endswith(family.architecture.lower())
    ):
        declared = family.architecture
    return ModelSpec(
        architecture=declared or outer.text("model_type"),
        family=None,
        rope_base=config.number("rope_theta", 10000),
        rope_scaling=scaling or None,
        layer_windows=read_windows(config, family.windows, layers, context) if has_windows else (),
        gated_mlp=family.gated_mlp,
        projections=family.projections,
        other_modules=family.other_modules,
        **read_experts(config, layers),
        **sizes,
    )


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
    if spec.expert_size % size:
        return f"does not divide the width of the model's experts, {spec.expert_size}"
    if spec.intermediate_size % size:
        return f"does not divide the model's intermediate_size of {spec.intermediate_size}"
    return None
