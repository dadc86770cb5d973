"""Small seeded models for tests."""

import json
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent.parent / "fixtures"
ALL_SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<|end|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_tokenizer(folder):
    """One token per byte. Like Llama's, it adds BOS, and so does its chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    words = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))


def write_model(folder, seed=0, tokenizer=True, **changes):
    """A Llama of the llama-gqa fixture's widths, so that both share compiled blocks."""
    import torch
    from safetensors.torch import save_file

    config = json.loads((FIXTURES / "models/llama-gqa/config.json").read_text())
    config |= {"vocab_size": 260, "num_hidden_layers": 2, "max_position_embeddings": 512} | changes
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    generator = torch.Generator().manual_seed(seed)

    def matrix(rows, columns, gain=1.0):
        return torch.randn(rows, columns, generator=generator) * gain / columns**0.5

    def norm(size=hidden):
        return 1 + 0.1 * torch.randn(size, generator=generator)

    weights = {
        "model.embed_tokens.weight": matrix(vocab, hidden, 4),
        "model.norm.weight": norm(),
        "lm_head.weight": matrix(vocab, hidden, 3),
    }
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        weights[f"{prefix}.input_layernorm.weight"] = norm()
        weights[f"{prefix}.post_attention_layernorm.weight"] = norm()
        for module, shape in projection_shapes(config).items():
            weights[f"{prefix}.{module}.weight"] = matrix(*shape, 1.5 if "attn" in module else 1)
        if config["model_type"] == "qwen3":
            weights[f"{prefix}.self_attn.q_norm.weight"] = norm(config["head_dim"])
            weights[f"{prefix}.self_attn.k_norm.weight"] = norm(config["head_dim"])
    folder.mkdir(parents=True)
    save_file({name: w.bfloat16() for name, w in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        write_tokenizer(folder)
    return folder


def projection_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    return {
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def write_adapter(folder, model, seed=0, rank=8, modules=ALL_SEVEN, gain=0.25):
    """A PEFT adapter for the model in the folder `model`."""
    import torch
    from safetensors.torch import save_file

    config = json.loads((model / "config.json").read_text())
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for layer in range(config["num_hidden_layers"]):
        for module, (rows, columns) in projection_shapes(config).items():
            if module.split(".")[1] in modules:
                prefix = f"base_model.model.model.layers.{layer}.{module}"
                a = torch.randn(rank, columns, generator=generator) / columns**0.5
                b = torch.randn(rows, rank, generator=generator) * gain / rank**0.5
                weights |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": 2 * rank, "target_modules": list(modules)}
    settings |= {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Shared: copy it before changing it."""
    return write_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="session")
def tiny_adapters(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        name: write_adapter(folder / name, tiny_model, seed)
        for seed, name in enumerate(["support", "tone"], start=1)
    }
