"""How transformers reads the families that only TensorRT-LLM converts.

Planning cannot wait for transformers to be imported, so what it knows is repeated here, and the
tests compare every row with it. A family without a row is read as if it were Llama.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from enginesmith.model.families import PROJECTIONS, WindowRule, every_layer, no_layer
from enginesmith.model.fields import Fields

_ATTENTION, _MLP = PROJECTIONS[:4], PROJECTIONS[4:]
_FUSED_MLP = ("mlp.gate_up_proj",)
_QUERY_KEY_VALUE = ("attention.query_key_value", "self_attention.query_key_value")
_GPT2_MODULES = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def _all_but_every(period: int) -> WindowRule:
    return lambda config, layer: (layer + 1) % config.count("sliding_window_pattern", period) != 0


def _even_layers(config: Fields, layer: int) -> bool:
    return layer % 2 == 0


def _qwen2_moe_layers(config: Fields, layer: int) -> bool:
    return layer % 2 == 0 and layer < config.count("max_window_layers", 28, least=0)


def _multi_query(config: Fields) -> dict[str, Any]:
    is_shared = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    return {"num_key_value_heads": 1} if is_shared else {}


def _mpt(config: Fields) -> dict[str, Any]:
    inner = int(config.number("expansion_ratio", 4) * config.count("d_model"))
    return {"intermediate_size": inner}


def _dbrx(config: Fields) -> dict[str, Any]:
    attention, mlp = config.section("attn_config"), config.section("ffn_config")
    return {
        "num_key_value_heads": attention.count("kv_n_heads", 1),
        "intermediate_size": mlp.count("ffn_hidden_size", 3584),
        "num_experts": mlp.count("moe_num_experts", 4),
    }


def _deepseek(config: Fields) -> dict[str, Any]:
    shared = config.count("n_shared_experts", 0, least=0) * config.count("moe_intermediate_size")
    return {"shared_expert_intermediate_size": shared, "head_dim": config.get("qk_rope_head_dim")}


@dataclass(frozen=True)
class OtherFamily:
    """What a family's config.json leaves unsaid."""

    architecture: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)
    """What transformers assumes for a missing field, where it does not derive the value."""
    derived: Callable[[Fields], dict[str, Any]] = lambda config: {}
    """Sizes that this family states in a way of its own, under their usual names."""
    windows: WindowRule = no_layer
    gated_mlp: bool = True
    projections: tuple[str, ...] = PROJECTIONS
    """Those of Llama's projections that its layers have, in the same role."""
    other_modules: tuple[str, ...] = ()
    """Its layers' other linear modules, which an adapter can target but enginesmith cannot pack."""


def _defaults(context: int, kv_heads: int | None = None, **others: Any) -> dict[str, Any]:
    return {"max_position_embeddings": context, "num_key_value_heads": kv_heads, **others}


_TIED: dict[str, Any] = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_WINDOW: dict[str, Any] = {"sliding_window": 4096}
_QWEN_MOE = {**_WINDOW, "use_sliding_window": False}
_PLAIN_MLP: dict[str, Any] = {"gated_mlp": False, "projections": ()}

OTHER_FAMILIES = {
    "bloom": OtherFamily("BloomForCausalLM", _TIED, **_PLAIN_MLP, other_modules=_QUERY_KEY_VALUE),
    "cohere": OtherFamily("CohereForCausalLM", _defaults(8192, **_TIED, rope_theta=5e5)),
    "cohere2": OtherFamily(
        "Cohere2ForCausalLM", _defaults(8192, **_TIED, **_WINDOW), windows=_all_but_every(4)
    ),
    "dbrx": OtherFamily("DbrxForCausalLM", derived=_dbrx, projections=()),
    "deepseek_v2": OtherFamily(
        "DeepseekV2ForCausalLM",
        _defaults(2048, n_shared_experts=2, qk_rope_head_dim=64),
        _deepseek,
        projections=(),
    ),
    "deepseek_v3": OtherFamily(
        "DeepseekV3ForCausalLM",
        _defaults(4096, 128, n_shared_experts=1, qk_rope_head_dim=64, first_k_dense_replace=3),
        _deepseek,
        projections=(),
    ),
    "exaone4": OtherFamily(
        "Exaone4ForCausalLM", _defaults(2048, 32, **_WINDOW), windows=_all_but_every(4)
    ),
    "falcon": OtherFamily(
        "FalconForCausalLM",
        {**_TIED, "multi_query": True},
        _multi_query,
        **_PLAIN_MLP,
        other_modules=_QUERY_KEY_VALUE,
    ),
    "gemma": OtherFamily("GemmaForCausalLM", _defaults(8192, 16, **_GEMMA)),
    "gemma2": OtherFamily(
        "Gemma2ForCausalLM", _defaults(8192, 4, **_GEMMA, **_WINDOW), windows=_even_layers
    ),
    "gemma3_text": OtherFamily(
        "Gemma3ForCausalLM",
        _defaults(131072, 4, **_GEMMA, **_WINDOW, rope_theta=1e6)
        | {"num_attention_heads": 8, "vocab_size": 262208},
        windows=_all_but_every(6),
    ),
    "glm": OtherFamily(
        "GlmForCausalLM",
        _defaults(131072, 2, head_dim=128),
        projections=(*_ATTENTION, "mlp.down_proj"),
        other_modules=_FUSED_MLP,
    ),
    "gpt2": OtherFamily(
        "GPT2LMHeadModel", {**_TIED, "n_positions": 1024}, **_PLAIN_MLP, other_modules=_GPT2_MODULES
    ),
    "gpt_bigcode": OtherFamily(
        "GPTBigCodeForCausalLM",
        {**_TIED, "n_positions": 1024, "multi_query": True},
        _multi_query,
        **_PLAIN_MLP,
        other_modules=_GPT2_MODULES,
    ),
    "gpt_neox": OtherFamily("GPTNeoXForCausalLM", **_PLAIN_MLP, other_modules=_QUERY_KEY_VALUE),
    "gpt_oss": OtherFamily(
        "GptOssForCausalLM",
        _defaults(131072, 8, head_dim=64, sliding_window=128, rope_theta=15e4),
        windows=_even_layers,
        projections=_ATTENTION,
    ),
    "gptj": OtherFamily("GPTJForCausalLM", **_PLAIN_MLP),
    "granite": OtherFamily("GraniteForCausalLM"),
    "granitemoe": OtherFamily("GraniteMoeForCausalLM", projections=_ATTENTION),
    "mixtral": OtherFamily(
        "MixtralForCausalLM",
        _defaults(131072, 8, rope_theta=1e6, num_local_experts=8),
        windows=every_layer,
        projections=_ATTENTION,
    ),
    "mpt": OtherFamily("MptForCausalLM", _TIED, _mpt, **_PLAIN_MLP),
    "nemotron": OtherFamily(
        "NemotronForCausalLM",
        _defaults(4096),
        gated_mlp=False,
        projections=(*_ATTENTION, "mlp.down_proj"),
        other_modules=("mlp.up_proj",),
    ),
    "opt": OtherFamily("OPTForCausalLM", _TIED, **_PLAIN_MLP),
    "persimmon": OtherFamily("PersimmonForCausalLM", _defaults(16384), **_PLAIN_MLP),
    "phi": OtherFamily(
        "PhiForCausalLM",
        gated_mlp=False,
        projections=_ATTENTION[:3],
        other_modules=("self_attn.dense", "mlp.fc1", "mlp.fc2"),
    ),
    "phi3": OtherFamily(
        "Phi3ForCausalLM",
        _defaults(4096),
        windows=every_layer,
        projections=("self_attn.o_proj", "mlp.down_proj"),
        other_modules=("self_attn.qkv_proj", *_FUSED_MLP),
    ),
    "phimoe": OtherFamily(
        "PhiMoEForCausalLM",
        _defaults(131072, 8, rope_theta=1e6, num_local_experts=16),
        windows=every_layer,
        projections=_ATTENTION,
    ),
    "qwen2_moe": OtherFamily(
        "Qwen2MoeForCausalLM",
        _defaults(32768, 16, **_QWEN_MOE, shared_expert_intermediate_size=5632),
        windows=_qwen2_moe_layers,
        projections=_ATTENTION,
        other_modules=tuple(name.replace("mlp.", "mlp.shared_expert.") for name in _MLP),
    ),
    "qwen3_moe": OtherFamily(
        "Qwen3MoeForCausalLM",
        _defaults(32768, 4, **_QWEN_MOE),
        windows=every_layer,
        projections=_ATTENTION,
    ),
    "starcoder2": OtherFamily(
        "Starcoder2ForCausalLM",
        _defaults(4096, 2, **_TIED),
        windows=every_layer,
        gated_mlp=False,
        projections=_ATTENTION,
        other_modules=("mlp.c_fc", "mlp.c_proj"),
    ),
}
"""By the `model_type` of a Hugging Face config."""
