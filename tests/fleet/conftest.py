import json

import pytest

from tests.support.hub import REPO, hub_server
from tests.support.pipeline import planned, write_recipe

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def llama_70b(tiny_model, tmp_path, monkeypatch):
    """Its plan for A100s at TP 4. On the Hub, only its config is read."""
    from huggingface_hub import constants

    toolchain = {"name": "tensorrt_llm", "version": "1.2.1", "gpu": "A100-80GB"}
    with hub_server(tiny_model) as hub:
        hub.files["config.json"] = json.dumps(
            json.loads(hub.files["config.json"]) | LLAMA_70B
        ).encode()
        for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):  # both are fixed at import
            value = getattr(constants, name).replace(constants.ENDPOINT, hub.url)
            monkeypatch.setattr(constants, name, value)
        with planned(write_recipe(tmp_path, REPO, tp_size=4, toolchain=toolchain)) as job:
            return job.plan
