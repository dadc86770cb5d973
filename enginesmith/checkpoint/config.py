"""A checkpoint's config.json, as TensorRT-LLM 0.16 writes it and 1.x reads it."""

from typing import Any

from enginesmith.model.attention import context_length, rope_type
from enginesmith.model.families import BY_ARCHITECTURE
from enginesmith.model.spec import ModelSpec
from enginesmith.values import Dtype

_COMMON = {
    "logits_dtype": "float32",
    "position_embedding_type": "rope_gpt_neox",
    "runtime_defaults": None,
    "use_parallel_embedding": False,
    "embedding_sharding_dim": 0,
    "qk_layernorm": False,  # Qwen3's are switched on by qwen_type
    "disable_weight_only_quant_plugin": False,
    "quantization": {
        "quant_algo": None,
        "kv_cache_quant_algo": None,
        "group_size": 128,
        "smoothquant_val": 0.5,
        "clamp_val": None,
        "use_meta_recipe": False,
        "has_zero_point": False,
        "pre_quant_scale": False,
        "exclude_modules": None,
    },
}


def checkpoint_config(model: ModelSpec, dtype: Dtype, tp_size: int, pp_size: int) -> dict[str, Any]:
    """The contents of config.json, for a model of one of enginesmith's own families."""
    positions = model.max_positions
    if rope_type(model.rope_scaling) == "yarn":  # TensorRT-LLM's table has only this many rows
        positions = context_length(positions, model.rope_scaling)
    return {
        "architecture": model.architecture,
        "dtype": dtype,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_size": model.head_size,
        "hidden_act": model.activation,
        "norm_epsilon": model.norm_epsilon,
        "max_position_embeddings": positions,
        "rotary_embedding_dim": model.head_size,
        "rotary_base": model.rope_base,
        "rotary_scaling": model.rope_scaling,
        "attn_bias": model.qkv_bias,
        "mlp_bias": model.mlp_bias,
        "tie_word_embeddings": model.tied_embeddings,
        # Our additions. TensorRT-LLM takes windows at run time, and carries these keys along.
        **({"sliding_window": model.sliding_window} if model.sliding_window else {}),
        **({"layer_windows": model.layer_windows} if len(set(model.layer_windows)) > 1 else {}),
        "mapping": {
            "world_size": tp_size * pp_size,
            "gpus_per_node": 8,
            "cp_size": 1,
            "tp_size": tp_size,
            "pp_size": pp_size,
            "moe_tp_size": tp_size,
            "moe_ep_size": 1,
        },
        **_COMMON,
        **BY_ARCHITECTURE[model.architecture].checkpoint,
    }
