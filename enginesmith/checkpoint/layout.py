"""Which part of which Hugging Face tensor goes where in a checkpoint."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from enginesmith.model.names import EMBEDDING, HEAD
from enginesmith.model.spec import ModelSpec


class Split(Enum):
    WHOLE = auto()
    ROWS = auto()
    """After zero rows are added up to a multiple of TP, which only the vocabulary can need."""
    COLUMNS = auto()
    KV_HEADS = auto()
    """By rows, but ranks share a head when there are fewer heads than ranks."""


@dataclass(frozen=True)
class Source:
    name: str
    shape: tuple[int, ...]
    split: Split = Split.WHOLE


@dataclass(frozen=True)
class Part:
    """Each TP rank's share of one source tensor. A vector counts as one column."""

    source: Source
    rows: int
    columns: int
    corners: tuple[tuple[int, int], ...]
    """For each rank, the row and column at which its share starts."""


def stage_tensors(model: ModelSpec, stage: int = 0, pp_size: int = 1) -> dict[str, list[Source]]:
    """The tensors of a pipeline stage, each with the sources that are stacked to make it."""
    vocabulary = (model.vocab_size, model.hidden_size)
    count = model.num_layers // pp_size
    tensors = {}
    if stage == 0:
        tensors["transformer.vocab_embedding.weight"] = [Source(EMBEDDING, vocabulary)]
    layer = _layer_tensors(model)
    for index in range(count):
        prefix = f"model.layers.{stage * count + index}."
        for name, sources in layer.items():
            tensors[f"transformer.layers.{index}.{name}"] = [
                Source(prefix + source.name, source.shape, source.split) for source in sources
            ]
    if stage == pp_size - 1:
        tensors["transformer.ln_f.weight"] = [Source("model.norm.weight", (model.hidden_size,))]
        tensors[HEAD] = [Source(HEAD, vocabulary, Split.ROWS)]
    return tensors


def _layer_tensors(model: ModelSpec) -> dict[str, list[Source]]:
    hidden, inner, head = model.hidden_size, model.intermediate_size, model.head_size
    q, kv = model.num_heads * head, model.num_kv_heads * head
    modules = {
        "input_layernorm": [Source("input_layernorm", (hidden,))],
        "attention.qkv": [
            Source("self_attn.q_proj", (q, hidden), Split.ROWS),
            Source("self_attn.k_proj", (kv, hidden), Split.KV_HEADS),
            Source("self_attn.v_proj", (kv, hidden), Split.KV_HEADS),
        ],
        "attention.dense": [Source("self_attn.o_proj", (hidden, q), Split.COLUMNS)],
        "post_layernorm": [Source("post_attention_layernorm", (hidden,))],
        # TensorRT-LLM's `gate` is not gate_proj. Swapping these two passes every shape check.
        "mlp.fc": [Source("mlp.gate_proj", (inner, hidden), Split.ROWS)],
        "mlp.gate": [Source("mlp.up_proj", (inner, hidden), Split.ROWS)],
        "mlp.proj": [Source("mlp.down_proj", (hidden, inner), Split.COLUMNS)],
    }
    if model.qk_norm:
        modules["attention.q_layernorm"] = [Source("self_attn.q_norm", (head,))]
        modules["attention.k_layernorm"] = [Source("self_attn.k_norm", (head,))]
    has_bias = {
        "attention.qkv": model.qkv_bias,
        "attention.dense": model.dense_bias,
        **dict.fromkeys(["mlp.fc", "mlp.gate", "mlp.proj"], model.mlp_bias),
    }
    tensors = {}
    for name, sources in modules.items():
        tensors[f"{name}.weight"] = [Source(f"{s.name}.weight", s.shape, s.split) for s in sources]
        if has_bias.get(name):
            tensors[f"{name}.bias"] = [_bias_of(source) for source in sources]
    return tensors


def _bias_of(module: Source) -> Source:
    # After a split by columns, the bias is added once the ranks' results are summed.
    split = Split.WHOLE if module.split is Split.COLUMNS else module.split
    return Source(f"{module.name}.bias", module.shape[:1], split)


def split_source(source: Source, tp_size: int, kv_heads: int) -> Part:
    rows, columns = source.shape[0], math.prod(source.shape[1:])
    ranks = range(tp_size)
    if source.split is Split.COLUMNS:
        columns //= tp_size
        return Part(source, rows, columns, tuple((0, rank * columns) for rank in ranks))
    blocks = {Split.WHOLE: 1, Split.ROWS: tp_size, Split.KV_HEADS: min(tp_size, kv_heads)}
    count = blocks[source.split]
    rows = -(-rows // count)
    return Part(source, rows, columns, tuple((r * count // tp_size * rows, 0) for r in ranks))


def stacked_shape(parts: list[Part]) -> tuple[int, ...]:
    shape = (sum(part.rows for part in parts), parts[0].columns)
    return shape[: len(parts[0].source.shape)]
