"""For any model and layout, the ranks put together are the model that transformers saved."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from enginesmith.checkpoint import convert_checkpoint
from enginesmith.hashing import digest_file

pytestmark = pytest.mark.integration

RENAMED = {
    "input_layernorm": "input_layernorm",
    "post_layernorm": "post_attention_layernorm",
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
    "attention.dense": "self_attn.o_proj",
    "mlp.fc": "mlp.gate_proj",
    "mlp.gate": "mlp.up_proj",
    "mlp.proj": "mlp.down_proj",
}
DTYPES = st.sampled_from(["float16", "bfloat16", "float32"])


@st.composite
def cases(draw):
    tp_size, pp_size = draw(st.sampled_from([1, 2, 3, 4, 6])), draw(st.integers(1, 3))
    heads = tp_size * draw(st.integers(1, 3))
    fitting = [
        n for n in range(1, heads + 1) if not heads % n and not (n % tp_size and tp_size % n)
    ]
    family = draw(st.sampled_from(["llama", "mistral", "qwen2", "qwen3"]))
    biases = {"attention_bias": draw(st.booleans()), "mlp_bias": draw(st.booleans())}
    config = AutoConfig.for_model(
        family,
        hidden_size=heads * draw(st.integers(1, 3)),
        intermediate_size=tp_size * draw(st.integers(1, 7)),
        num_hidden_layers=pp_size * draw(st.integers(1, 2)),
        num_attention_heads=heads,
        num_key_value_heads=draw(st.sampled_from(fitting)),
        head_dim=draw(st.sampled_from([2, 4, 6])),
        vocab_size=draw(st.integers(3, 40)),
        tie_word_embeddings=draw(st.booleans()),
        **(biases if family == "llama" else {}),
    )
    return config, tp_size, pp_size


def same(tensors):
    assert all(torch.equal(tensor, tensors[0]) for tensor in tensors)
    return tensors[0]


def join_qkv(shards, config):
    """Also checks that each rank holds the KV heads that its query heads attend to."""
    size, per_rank = config.head_dim, config.num_attention_heads // len(shards)
    group = config.num_attention_heads // config.num_key_value_heads
    queries, keys, values = [], {}, {}
    for rank, shard in enumerate(shards):
        queries.append(shard[: per_rank * size])
        needed = sorted({(rank * per_rank + head) // group for head in range(per_rank)})
        for found, heads in zip((keys, values), shard[per_rank * size :].chunk(2), strict=True):
            for head, rows in zip(needed, heads.split(size), strict=True):
                same([found.setdefault(head, rows), rows])
    return torch.cat(queries), torch.cat([*keys.values()]), torch.cat([*values.values()])


def reassemble(out, config, tp_size, pp_size):
    state = {}
    for stage in range(pp_size):
        ranks = [load_file(out / f"rank{stage * tp_size + n}.safetensors") for n in range(tp_size)]
        assert all(rank.keys() == ranks[0].keys() for rank in ranks)
        for name in ranks[0]:
            shards = [rank[name] for rank in ranks]
            if name == "transformer.vocab_embedding.weight" and stage == 0:
                state["model.embed_tokens.weight"] = same(shards)
            elif name == "transformer.ln_f.weight" and stage == pp_size - 1:
                state["model.norm.weight"] = same(shards)
            elif name == "lm_head.weight" and stage == pp_size - 1:
                state[name], padding = torch.cat(shards).tensor_split([config.vocab_size])
                assert len(padding) < tp_size
                assert not padding.any()
            else:
                _, _, index, *path, kind = name.split(".")
                prefix = f"model.layers.{stage * config.num_hidden_layers // pp_size + int(index)}"
                for module, tensor in join_module(".".join(path), kind, shards, config):
                    state[f"{prefix}.{module}.{kind}"] = tensor
    return state


def join_module(module, kind, shards, config):
    if module == "attention.qkv":
        return zip([f"self_attn.{x}_proj" for x in "qkv"], join_qkv(shards, config), strict=True)
    if module in ("mlp.fc", "mlp.gate"):
        return [(RENAMED[module], torch.cat(shards))]
    by_columns = module in ("attention.dense", "mlp.proj") and kind == "weight"
    return [(RENAMED[module], torch.cat(shards, 1) if by_columns else same(shards))]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(cases(), DTYPES, DTYPES, st.integers(1, 600), st.integers(97, 5000))
def test_ranks_reassemble_to_the_source(case, source_dtype, dtype, block_bytes, chunk_bytes):
    config, tp_size, pp_size = case
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, source_dtype))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(generator=generator)

    # Tiny blocks and chunks put their edges inside headers, rows and even single values.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("enginesmith.checkpoint.writer.BLOCK_BYTES", block_bytes),
        mock.patch("enginesmith.checkpoint.writer.CHUNK_BYTES", chunk_bytes),
        mock.patch("enginesmith.hashing.CHUNK_BYTES", chunk_bytes),
    ):
        source, out = Path(folder, "model"), Path(folder, "out")
        model.save_pretrained(source, max_shard_size="8KB")
        out.mkdir()
        digests = convert_checkpoint(
            source, out, dtype=dtype, tp_size=tp_size, pp_size=pp_size, digests=True
        )

        assert digests == {path.name: digest_file(path) for path in out.iterdir()}
        expected = {name: t.to(getattr(torch, dtype)) for name, t in model.state_dict().items()}
        found = reassemble(out, config, tp_size, pp_size)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        written = json.loads((out / "config.json").read_text())
    assert written["head_size"] == config.head_dim
    assert written["mlp_bias"] == ("model.layers.0.mlp.up_proj.bias" in expected)
    assert written["attn_bias"] == ("model.layers.0.self_attn.q_proj.bias" in expected)
    assert written.get("qwen_type") == (config.model_type if "qwen" in config.model_type else None)
