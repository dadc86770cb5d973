"""The model families that enginesmith converts itself, and all that differs between them.

A family is a decoder of Llama's shape: RMS norms, RoPE, and a gated MLP with SiLU.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from enginesmith.model.fields import Fields

PROJECTIONS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
"""The linear modules of a layer, by transformers' names."""

WindowRule = Callable[[Fields, int], bool]
"""Whether a config gives a layer its `sliding_window`, where no `layer_types` says so."""


def no_layer(config: Fields, layer: int) -> bool:
    """The rule of a family that attends to the whole context."""
    return False


def every_layer(config: Fields, layer: int) -> bool:
    """The rule of a family whose layers all have the window."""
    return True


def _upper_layers(config: Fields, layer: int) -> bool:
    return layer >= config.count("max_window_layers", 28, least=0)


@dataclass(frozen=True, kw_only=True)
class Family:
    """How transformers reads a family's config, and how TensorRT-LLM names it."""

    label: str
    architecture: str
    defaults: dict[str, Any]
    """What transformers assumes for a missing field, where it does not derive the value."""
    windows: WindowRule
    biases: dict[str, str | bool]
    """For `qkv`, `dense` and `mlp`: true, or the config field that switches the bias on."""
    refused: dict[str, str] = field(default_factory=dict)
    """Switches that transformers obeys and an engine would not, each with the reason."""
    qk_norm: bool = False
    """Whether each head's query and key are normalized before RoPE."""
    checkpoint: dict[str, Any]
    """The fields that only this family has in a checkpoint's config.json."""


_NO_EXPERTS = {
    "num_experts": 0,
    "shared_expert_intermediate_size": 0,
    "top_k": 0,
    "sparse_mixer_epsilon": 0.01,
    "tp_mode": 0,
    "device_limited_n_group": 0,
    "device_limited_topk_group": 0,
    "device_limited_routed_scaling_factor": 1.0,
}
_LLAMA_CHECKPOINT = {
    "moe": {**_NO_EXPERTS, "normalization_mode": None},
    "residual_mlp": False,
    "remove_duplicated_kv_heads": False,
    "fc_after_embed": False,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "layer_idx_offset": 0,
}
_QWEN_CHECKPOINT = {
    "moe": {**_NO_EXPERTS, "normalization_mode": 0},
    "moe_intermediate_size": 0,
    "moe_shared_expert_intermediate_size": 0,
    "num_labels": 1,
    "seq_length": 8192,
    "use_logn_attn": False,
}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
}

FAMILIES = {
    "llama": Family(
        label="Llama",
        architecture="LlamaForCausalLM",
        defaults={"max_position_embeddings": 2048},
        windows=no_layer,
        biases={"qkv": "attention_bias", "dense": "attention_bias", "mlp": "mlp_bias"},
        checkpoint=_LLAMA_CHECKPOINT,
    ),
    "mistral": Family(
        label="Mistral",
        architecture="MistralForCausalLM",
        defaults=_MISTRAL,
        windows=every_layer,
        biases={},
        checkpoint=_LLAMA_CHECKPOINT,
    ),
    "qwen2": Family(
        label="Qwen2",
        architecture="Qwen2ForCausalLM",
        defaults=_QWEN,
        windows=_upper_layers,
        biases={"qkv": True},
        checkpoint=_QWEN_CHECKPOINT | {"qwen_type": "qwen2"},
    ),
    "qwen3": Family(
        label="Qwen3",
        architecture="Qwen3ForCausalLM",
        defaults=_QWEN | {"head_dim": 128},
        windows=_upper_layers,
        biases={},
        refused={"attention_bias": "TensorRT-LLM's Qwen has no bias on o_proj."},
        qk_norm=True,
        checkpoint=_QWEN_CHECKPOINT | {"qwen_type": "qwen3"},
    ),
}
"""By the `model_type` of a Hugging Face config."""

BY_ARCHITECTURE = {family.architecture: family for family in FAMILIES.values()}
FAMILY_NAMES = ", ".join(family.label for family in FAMILIES.values())
