"""The shipped recipes, unchanged, planned against a local Hub that has configs and no weights."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from tests.support.cli import enginesmith, enginesmith_json
from tests.support.models import ALL_SEVEN

pytestmark = pytest.mark.integration

CONFIGS = Path(__file__).parents[2] / "configs"
COMMIT = "c0" * 20


def llama(hidden, inner, layers, heads, kv_heads, context, **more):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        "vocab_size": 32000,
        "torch_dtype": "float16",
    }
    tokenizer = {"model": {"type": "WordLevel", "vocab": {"<s>": 1}, "unk_token": "<s>"}}
    return {"config.json": config | more, "tokenizer.json": tokenizer, "model.safetensors": None}


def adapter(rank):
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 32, "target_modules": ALL_SEVEN}
    return {"adapter_config.json": config, "adapter_model.safetensors": None}


LLAMA_3 = {
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
UNTIED_LLAMA_3 = LLAMA_3 | {"tie_word_embeddings": False}
LLAMA_2_7B = llama(4096, 11008, 32, 32, 32, 4096)
REPOSITORIES = {
    "unsloth/Llama-3.2-3B-Instruct": llama(3072, 8192, 28, 24, 8, 131072, **LLAMA_3),
    "ss-galileo/llama-3.2-3B-lora": adapter(16),
    "meta-llama/Llama-3.1-8B-Instruct": llama(4096, 14336, 32, 32, 8, 131072, **UNTIED_LLAMA_3),
    "meta-llama/Llama-3.3-70B-Instruct": llama(8192, 28672, 80, 64, 8, 131072, **UNTIED_LLAMA_3),
    "meta-llama/Llama-2-7b-hf": LLAMA_2_7B,
    "meta-llama/Llama-2-7b-chat-hf": LLAMA_2_7B,
    "JackFram/llama-68m": llama(768, 3072, 2, 12, 12, 2048, torch_dtype="float32"),
    "TinyLlama/TinyLlama_v1_1": llama(2048, 5632, 22, 32, 4, 2048, torch_dtype="float32"),
    "lmsys/vicuna-7b-v1.5": LLAMA_2_7B,
    "FlagAlpha/Llama2-Chinese-7b-Chat-LoRA": adapter(8),
}


def listed(name, content):
    data = json.dumps(content).encode()
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    weights = {"size": 1 << 30, "oid": "ab" * 32, "pointerSize": 130}
    return entry if content else entry | {"size": 1 << 30, "lfs": weights}


class ConfigsOnly(BaseHTTPRequestHandler):
    def do_GET(self):
        words = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        repository, verb = "/".join(words[:2]), words[2]
        files = REPOSITORIES[repository]
        if verb == "resolve":
            document = files[words[-1]]
        elif verb == "tree":
            document = [listed(name, content) for name, content in files.items()]
        else:
            document = {"id": repository, "sha": COMMIT}
        data = json.dumps(document).encode()
        self.send_response(200 if document else 403)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), ConfigsOnly) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_OFFLINE": "0",
        }
        server.shutdown()


EXPECTED = {
    "llama-3.1-8b": (["--max_batch_size 64", "--max_seq_len 8192"], []),
    "llama-3.2-3b-support": (["--max_seq_len 4096", "--max_lora_rank 16"], []),
    "llama-3.3-70b": (["--max_batch_size 32", "--max_seq_len 8192"], []),
    "llama-3.2-3b-lora-tp2": (
        ["--max_num_tokens 128000", "--gather_generation_logits", "--max_lora_rank 16"],
        ["attn_k (k_proj) and attn_v (v_proj)", "mlp_4h_to_h (down_proj)"],
    ),
    "llama-2-7b-speculative": (
        ["--max_seq_len 5048", "--max_draft_len 10", "mode draft_tokens_external"],
        ["past the model's context of 4096"],
    ),
    "llama-2-7b-chat-triton": (["--max_seq_len 3072", "--max_batch_size 64"], ["paged_kv_cache"]),
    "tinyllama-executor": (["--gemm_plugin float16", "--max_seq_len 2048"], []),
    "vicuna-7b-multi-lora": (
        ["--max_seq_len 2048", "attn_dense attn_k attn_q attn_v mlp_4h_to_h mlp_gate mlp_h_to_4h"],
        ["use_custom_all_reduce is left out"],
    ),
}


@pytest.mark.parametrize("recipe", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_plans(recipe, hub):
    plan = enginesmith_json("plan", recipe, env=hub)
    in_command, in_warnings = EXPECTED[recipe.stem]
    for words in in_command:
        assert words in " ".join(plan["build_command"])
    for words in in_warnings:
        assert words in " ".join(plan["warnings"])


def test_the_readme_shows_a_shipped_recipe():
    shown = (CONFIGS.parent / "README.md").read_text().split("```yaml")[1].partition("```")[0]
    shipped = (CONFIGS / "llama-3.2-3b-support.yaml").read_text()
    assert yaml.safe_load(shown) == yaml.safe_load(shipped)


def test_the_vicuna_report_as_typed_is_refused(hub, tmp_path):
    corrected = (CONFIGS / "vicuna-7b-multi-lora.yaml").read_text()
    (tmp_path / "typed.yaml").write_text(corrected.replace("attn_q attn_k attn_v", "attn_qkv"))
    refusal = enginesmith("plan", tmp_path / "typed.yaml", env=hub, expect=2).stderr
    assert "lacks attn_k, attn_q, attn_v" in refusal
