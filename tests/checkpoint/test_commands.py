import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch

from benchmarks.measure import measure
from tests.support.cli import enginesmith, enginesmith_json
from tests.support.edits import ABSENT, change_tensors, changed_copy, load_tensors, remove_weights
from tests.support.models import FIXTURES, write_model

pytestmark = pytest.mark.integration

MODEL, ADAPTER = FIXTURES / "models/llama-gqa", FIXTURES / "adapters/qv-only"


def test_convert_writes_a_checkpoint_without_heavy_imports(tmp_path):
    model, out = changed_copy("models/llama-gqa", tmp_path / "modèle 1"), tmp_path / "new/out put"
    torch.save(load_tensors(model), model / "pytorch_model.bin")
    remove_weights(model)

    result = enginesmith(
        *("convert", model, out, "--dtype", "float16", "--tp-size", 2, "--pp-size", 2),
        *("--merge", ADAPTER, "--json"),
        env={"PYTHONPROFILEIMPORTTIME": "1"},
    )

    report = json.loads(result.stdout)
    assert report["files"] == {path.name: path.stat().st_size for path in out.iterdir()}
    assert len(report["files"]) == 5
    assert "65,504" in report["warnings"][0]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "prefect", "boto3", "huggingface_hub"}


def test_a_failure_in_the_last_tensor_leaves_nothing(tmp_path):
    model = changed_copy("models/llama-gqa", tmp_path / "model")
    change_tensors(model, {"lm_head.weight": torch.full((128, 64), 1e6)})
    result = enginesmith("convert", model, tmp_path / "out", "--dtype", "float16", expect=2)
    assert "lm_head.weight" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    assert "already exists" in enginesmith("convert", MODEL, tmp_path, expect=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_convert_lora_writes_the_two_arrays_in_the_models_dtype(tmp_path):
    report = enginesmith_json("convert-lora", ADAPTER, tmp_path / "out", "--model", MODEL)
    assert (report["modules"], report["max_rank"]) == (["attn_q", "attn_v"], 8)
    dtypes = {path.name: np.load(path).dtype.str for path in (tmp_path / "out").iterdir()}
    assert dtypes == {"model.lora_config.npy": "<i4", "model.lora_weights.npy": "|V2"}


@pytest.mark.parametrize("stored_as", ["safetensors", "bin"])
def test_memory_does_not_grow_with_a_tensor(tmp_path, stored_as):
    def peak_mib(vocab_size):
        model = write_model(tmp_path / str(vocab_size), tokenizer=False, tie_word_embeddings=True)
        config = json.loads((model / "config.json").read_text()) | {"vocab_size": vocab_size}
        (model / "config.json").write_text(json.dumps(config))
        embedding = torch.ones(vocab_size, 64, dtype=torch.bfloat16)
        change_tensors(model, {"model.embed_tokens.weight": embedding, "lm_head.weight": ABSENT})
        if stored_as == "bin":
            torch.save(load_tensors(model), model / "pytorch_model.bin")
            remove_weights(model)
        command = [sys.executable, "-m", "enginesmith", "convert", model, model / "out"]
        peak = measure(["taskset", "-c", str(min(os.sched_getaffinity(0))), *command]).peak_mib
        shutil.rmtree(model)
        return peak

    assert peak_mib(1_000_000) < peak_mib(100_000) + 16  # 122 MiB of embeddings against 12
