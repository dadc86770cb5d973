"""Which of PEFT's options a plain LoRA, W + scale * B @ A, can reproduce."""

from enginesmith.errors import InputError
from enginesmith.model.fields import Fields
from enginesmith.model.spec import ModelSpec

MERGE_FIRST = (
    "Fold the adapter into its base model with PEFT's merge_and_unload(), and build that model."
)

_UNSUPPORTED = {
    "use_dora": "DoRA's magnitudes have no place in the packed arrays.",
    "trainable_token_indices": "That changes the embeddings, which all requests share.",
    "lora_bias": "The packed arrays hold no biases.",
    "layer_replication": "That adds layers to the base model.",
    "target_parameters": "LoRA on bare parameters has no TensorRT-LLM module.",
    "alora_invocation_tokens": "TensorRT-LLM applies an adapter to every token.",
    "use_qalora": "QA-LoRA pools its inputs, and TensorRT-LLM does not.",
}

# Every other initialisation also rewrites the base weights that the adapter was trained on.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

_READ = {
    "alpha_pattern",
    "bias",
    "ensure_weight_tying",
    "exclude_modules",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "modules_to_save",
    "peft_type",
    "r",
    "rank_pattern",
    "target_modules",
    "task_type",
    "use_rslora",
}
_NO_EFFECT_ON_INFERENCE = {
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",  # these three count only under their init_lora_weights
    "eva_config",
    "loftq_config",
    "fan_in_fan_out",  # PEFT turns it off for linear layers
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}


def check_features(config: Fields, model: ModelSpec) -> list[str]:
    """Refuse what the packed arrays cannot hold. Returns warnings."""
    if config.values.keys() & {"lora_parameters", "fine_tune_type"}:
        raise InputError(
            f"{config.origin} is MLX's, not PEFT's. Fuse the adapter into its base model with "
            "`mlx_lm.fuse`, and build that model."
        )
    if config.text("peft_type", "LORA") != "LORA":
        raise config.refusal("peft_type", f"Only LORA is supported. {MERGE_FIRST}")
    if config.text("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise config.refusal("task_type", "Engines generate text: use a CAUSAL_LM adapter.")
    for name, reason in _UNSUPPORTED.items():
        if config.get(name):
            raise config.refusal(name, f"{reason} {MERGE_FIRST}")
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        raise config.refusal(
            "init_lora_weights",
            "Such an adapter can depend on changed base weights. Save it as a plain LoRA with "
            "save_pretrained(path_initial_model_for_weight_conversion=...), or fold it into its "
            "base model with merge_and_unload().",
        )
    if config.text("bias", "none") != "none" and (model.qkv_bias or model.mlp_bias):
        raise config.refusal("bias", f"That changes the base model's biases. {MERGE_FIRST}")
    warnings = []
    for name in sorted(config.values.keys() - _READ - _NO_EFFECT_ON_INFERENCE):
        if not config.get(name):
            continue
        # PEFT names the switch of each new variant in one of these two ways.
        if name.startswith("use_") or name.endswith("_config"):
            raise config.refusal(name, f"That variant of LoRA is not supported. {MERGE_FIRST}")
        warnings.append(f"{config.origin} has the unknown field {name!r}, which is ignored.")
    return warnings
