"""A model's sizes, under whichever names its family gives them."""

from typing import Any

from enginesmith.model.attention import older_rope_keys
from enginesmith.model.fields import Fields
from enginesmith.model.other_families import OtherFamily

MAX_LAYERS = 1024
MAX_HEADS = 4096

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


def under_usual_names(stated: Fields, family: OtherFamily) -> Fields:
    """The config with its family's defaults, and its sizes under Llama's names."""
    values = family.defaults | stated.values | older_rope_keys(stated)
    for name, spellings in _SPELLINGS.items():
        found = (each.get(key) for each in (stated.values, values) for key in (name, *spellings))
        values[name] = next(filter(None, found), None)
    values |= family.derived(Fields(values, stated.origin))
    config = Fields(
        {key: value for key, value in values.items() if value is not None}, stated.origin
    )
    if "num_attention_heads" not in config.values:
        raise config.refusal(
            "num_attention_heads", "Add it. Models without attention are not supported."
        )
    config.values.setdefault("intermediate_size", 4 * config.count("hidden_size"))
    config.values.setdefault("max_position_embeddings", 2048)
    return config


def read_experts(config: Fields, layers: int) -> dict[str, Any]:
    """ModelSpec's fields for a mixture of experts. Empty for a dense model."""
    if not config.get("num_experts"):
        return {}
    first = config.count("first_k_dense_replace", 0, least=0)
    step, listed = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(listed, list):
        raise config.expected("mlp_only_layers", "a list of layers")
    return {
        "num_experts": config.count("num_experts"),
        "expert_size": config.count("moe_intermediate_size", 0, least=0),
        "shared_expert_size": config.count("shared_expert_intermediate_size", 0, least=0),
        "dense_layers": sum(n < first or (n + 1) % step > 0 or n in listed for n in range(layers)),
    }


def read_sizes(config: Fields) -> dict[str, Any]:
    """The fields of ModelSpec that every model has."""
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
