"""The driver of gptManagerBenchmark, against a stand-in for that program."""

import json
import sys
from pathlib import Path

import pytest

from enginesmith.bench.run import run_benchmark
from enginesmith.bench.settings import BenchSettings
from enginesmith.checkpoint.config import checkpoint_config
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import StageError
from enginesmith.lora import convert_adapter
from enginesmith.lora.modules import BY_NAME
from enginesmith.model.config import read_model
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.models import FIXTURES

pytestmark = pytest.mark.integration

STAND_IN = Path(__file__).with_name("gpt_manager_stand_in.py")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(version="1.2.1", tp_size=1, adapters=("all-seven", "qv-only"), drafts=0, **settings):
        programs = tmp_path / "environment"
        programs.mkdir()
        (programs / "python").symlink_to(sys.executable)
        program = programs / "gptManagerBenchmark"
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{STAND_IN}" "$@"\n')
        program.chmod(0o755)
        pythons = json.dumps({version: str(programs / "python")})
        monkeypatch.setenv("ENGINESMITH_TRTLLM_PYTHONS", pythons)
        bundle = write_release(tmp_path / "a release", version, tp_size, adapters, drafts)
        target = ToolchainSettings(name="tensorrt_llm", version=version, gpu="A100-80GB")
        return run_benchmark(
            bundle, load_toolchain(target), BenchSettings(**settings), tmp_path / "work dir"
        )

    return run


def write_release(root, version, tp_size, adapters, drafts):
    model = read_model(FIXTURES / "models/llama-gqa")
    build = {"max_batch_size": 4, "max_input_len": 48, "max_seq_len": 64, "max_num_tokens": 48}
    build["max_draft_len"] = drafts
    build["plugin_config"] = {"lora_plugin": "float16"}
    build["lora_config"] = {"lora_target_modules": list(BY_NAME), "max_lora_rank": 8}
    config = {"version": version, "build_config": build}
    config["pretrained_config"] = checkpoint_config(model, "float16", tp_size, 1)
    (root / "engine").mkdir(parents=True)
    (root / "engine/config.json").write_text(json.dumps(config))
    for name in adapters:
        source = FIXTURES / "adapters" / name
        convert_adapter(source, root / "adapters" / name, model=model, dtype="float16")
    return Bundle(root)


@pytest.mark.parametrize(
    ("version", "tp_size"),
    [("0.16.0", 1), ("1.2.1", 2)],
)
def test_eight_task_ids_all_have_their_weights(run, tmp_path, version, tp_size):
    result = run(version, tp_size, task_ids=8, input_stdev=30, output_stdev=30)

    [dataset] = tmp_path.glob("work dir/*/dataset.json")
    samples = json.loads(dataset.read_text())["samples"]
    assert {sample["task_id"] for sample in samples} == set(range(8))
    assert (result.tool, result.gpu, result.task_ids) == ("gptManagerBenchmark", "A100-80GB", 8)
    assert result.tokens_per_second == sum(sample["output_len"] for sample in samples) / 2
    assert dict(result.latency_ms) == {"mean": 60, "p50": 50, "p90": 90, "p99": 99}


def test_the_target_of_a_draft_model_loads(run):
    assert run(drafts=4).requests == 32


def test_an_engine_with_room_for_adapters_runs_without_any(run):
    assert run(adapters=()).task_ids == 0


@pytest.mark.parametrize(
    ("version", "fault", "message"),
    [
        ("0.16.0", "evicted", "answered 16 of 32 requests and counted 16 errors"),
        ("0.16.0", "logged", "logged 1 errors.*fetching new request"),
        ("1.2.1", "crash", "exited with status 1.*out of memory"),
        ("1.2.1", "no results", "no usable results"),
    ],
)
def test_any_failure_fails_the_run(run, monkeypatch, version, fault, message):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    with pytest.raises(StageError, match=f"(?s){message}"):
        run(version)
