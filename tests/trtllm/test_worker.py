"""Measuring a worker, building on it, and TensorRT-LLM's own converter."""

import dataclasses
import json
import logging
import shutil
import subprocess
import sys

import pytest

from enginesmith.engine.info import read_engine
from enginesmith.errors import InputError, StageError
from tests.support.models import FIXTURES, write_model
from tests.trtllm.support import NEW, OLD, build_job, toolchain

AWQ_WIDTHS = {"hidden_size": 256, "intermediate_size": 256}  # two groups of 128


@pytest.fixture
def job(tmp_path, tiny_model):
    return build_job(tmp_path / "a job", tiny_model, tp_size=2, flags="--max_batch_size 4")


def test_one_worker_measures_each_of_its_versions(new_worker, monkeypatch):
    pythons = {version: str(new_worker(version).python) for version in (OLD, NEW)}
    monkeypatch.setenv("ENGINESMITH_TRTLLM_PYTHONS", json.dumps(pythons))
    old, new = toolchain(OLD).measure(2), toolchain(NEW).measure(2)
    assert old | {"libraries": None} == {
        "gpu": "A100-80GB",
        "gpu_model": "NVIDIA A100-SXM4-80GB",
        "gpu_count": 2,
        "sm": 80,
        "driver": "580.95.05",
        "cuda": "12.6",
        "tensorrt": "10.7.0",
        "tensorrt_llm": "0.16.0",
        "libraries": None,
    }
    assert len({*old["libraries"].values(), *new["libraries"].values()}) == 4
    with pytest.raises(InputError, match=r"no TensorRT-LLM 1.2.0, only 0.16.0, 1.2.1"):
        toolchain("1.2.0").measure()


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        ({"gpu": "A10"}, {}, "builds for the A100-80GB, but this worker has the A10"),
        ({"gpu": "A100-40GB"}, {}, "has the A100-40GB"),
        ({"gpus": [["A100", 80, 80], ["NVIDIA A10", 22, 86]]}, {}, "has the A10 "),
        ({"gpu_count": 0}, {}, "needs an NVIDIA GPU"),
        ({}, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is ''"),
        ({}, {"CUDA_VISIBLE_DEVICES": "1"}, "2 ranks need one GPU each, and this worker has 1"),
        ({}, {"PATH": "/nowhere"}, "Install Open MPI"),
    ],
)
def test_a_worker_that_differs_refuses(options, variables, words, new_worker, monkeypatch):
    new_worker(**options)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=words):
        toolchain().measure(2)


def test_a_wrong_interpreter_is_refused(new_worker, monkeypatch, tmp_path):
    for python, words in {
        new_worker("1.2.0").python: "has TensorRT-LLM 1.2.0, not 1.2.1",
        tmp_path / "absent": "which is not a program",
        sys.executable: "no package named tensorrt_llm",
    }.items():
        monkeypatch.setenv("ENGINESMITH_TRTLLM_PYTHONS", json.dumps({NEW: str(python)}))
        with pytest.raises(InputError, match=words):
            toolchain().measure()


def test_a_setting_that_names_no_version_is_refused(monkeypatch):
    monkeypatch.setenv("ENGINESMITH_TRTLLM_PYTHONS", '{"latest": "/usr/bin/python3"}')
    with pytest.raises(InputError, match="ENGINESMITH_TRTLLM_PYTHONS: 'latest' is not a version"):
        toolchain().measure()


def test_a_build_streams_its_log_and_gives_the_planned_limits(job, new_worker, caplog, monkeypatch):
    worker = new_worker()
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_the_builder")
    monkeypatch.setenv("BUILDER_FORCE_NUM_PROFILES", "1")
    with caplog.at_level(logging.INFO, "enginesmith"):
        toolchain().build(job)
    assert "Building rank 1" in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert read_engine(job.out).limits == job.plan.limits
    assert {path.name for path in job.out.iterdir()} == {
        "config.json",
        "rank0.engine",
        "rank1.engine",
    }
    assert (
        not {"HF_TOKEN", "BUILDER_FORCE_NUM_PROFILES"}
        & worker.calls("build")[0]["environment"].keys()
    )


def test_the_timing_cache_is_reused_unless_fresh_or_rejected(job, new_worker):
    worker, board = new_worker(), "NVIDIA A100-SXM4-80GB"
    toolchain().build(job)
    toolchain().build(job)
    toolchain().build(dataclasses.replace(job, fresh=True))
    job.timing_cache.write_text("another board")
    toolchain().build(job)
    used = [call["timing_cache"] for call in worker.calls("build")]
    assert used == [None, board, None, "another board", None]
    assert job.timing_cache.read_text() == board


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("killed", "SIGKILL.*ran out of memory.*lower `workers`"),
        ("gpu full", "(?s)The GPU ran out of memory.*Requested size was"),
        ("rank lost", "rank1.engine is missing"),
    ],
)
def test_a_failed_build_is_explained(fault, words, job, new_worker):
    new_worker(fault=fault)
    with pytest.raises(StageError, match=words):
        toolchain().build(job)
    assert not job.timing_cache.exists()


def test_a_builder_with_other_defaults_still_builds_the_planned_engine(job, new_worker):
    changes = {"tokens_per_block": {"default": 128}, "moe_plugin": {"default": "disable"}}
    new_worker(flag_changes=changes | {"dora_plugin": None})
    toolchain().build(job)
    plugins = read_engine(job.out).config["build_config"]["plugin_config"]
    assert (plugins["tokens_per_block"], plugins["moe_plugin"]) == (32, "float16")


@pytest.mark.parametrize(
    ("change", "words"),
    [(None, "has no --gemm_plugin"), ({"choices": ["fp8"]}, "not accept --gemm_plugin float16")],
)
def test_a_builder_that_lacks_a_flag_is_not_run(change, words, new_worker, tiny_model, tmp_path):
    worker = new_worker(flag_changes={"gemm_plugin": change})
    with pytest.raises(InputError, match=words):
        toolchain().build(build_job(tmp_path, tiny_model, flags="--gemm_plugin auto"))
    assert worker.calls("build") == []


def test_the_stand_in_rejects_what_its_version_lacks(new_worker):
    for version, flag in [(OLD, "--dora_plugin"), (NEW, "--gpus_per_node"), (NEW, "--max_batch")]:
        command = [new_worker(version).python, "-m", "tensorrt_llm.commands.build", flag, "1"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert f"unrecognized arguments: {flag}" in result.stderr


@pytest.mark.parametrize(
    ("quantization", "algorithm", "calibrated"),
    [
        ("int4_weight_only", "W4A16", False),
        ("int4_awq", "W4A16_AWQ", True),
        ({"method": "int8_weight_only", "kv_cache": "int8"}, "W8A16", True),
    ],
)
def test_quantization_goes_through_the_vendor_converter(
    quantization, algorithm, calibrated, new_worker, tmp_path
):
    worker, prompts = new_worker(), ('naïve "quotes"\nand a newline', "two")
    model = write_model(tmp_path / "model", **AWQ_WIDTHS)
    job = build_job(tmp_path, model, calibration=prompts, tp_size=2, quantization=quantization)
    toolchain().build(job)
    assert read_engine(job.out).quantization == algorithm
    assert worker.calls("convert")[0]["calibration"] == (list(prompts) if calibrated else None)


@pytest.mark.parametrize("kind", ["Mistral", "Phi3"])
def test_the_converter_sees_no_code_no_telling_path_and_old_spellings(kind, new_worker, tmp_path):
    new_worker()
    changes = {
        "model_type": kind.lower(),
        "architectures": [f"{kind}ForCausalLM"],
        "sliding_window": 16,
        "rope_theta": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
    }
    model = write_model(tmp_path / "from avila", **AWQ_WIDTHS, **changes)
    (model / "words.py").write_text("raise SystemExit")
    (model / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": "words.Words"}}')
    job = build_job(tmp_path / "vila job", model, quantization="int4_awq", calibration=("a",))
    config = json.loads((job.checkpoint_dir / "config.json").read_text())
    assert (config["rotary_base"], config["sliding_window"]) == (5e5, 16)


def test_a_qwen_that_transformers_5_saved_calibrates_on_few_prompts(new_worker, tmp_path):
    worker = new_worker()
    model = shutil.copytree(FIXTURES / "models" / "qwen2", tmp_path / "model")
    saved = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|im_start|>"]}
    (model / "tokenizer_config.json").write_text(json.dumps(saved))
    quantization = {"method": "int8_weight_only", "kv_cache": "int8"}
    build_job(tmp_path / "job", model, calibration=("a", "b", "c"), quantization=quantization)
    assert set(worker.calls("convert")[0]["calibration"]) == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("changes", "fault", "words"),
    [
        ({"rope_theta": 5e5}, "rope lost", "wrote rope_theta 10000.0, not 500000.0"),
        ({"model_type": "olmo", "architectures": ["OlmoForCausalLM"]}, None, "cannot convert this"),
    ],
)
def test_a_wrong_or_failed_conversion_is_explained(changes, fault, words, new_worker, tmp_path):
    new_worker(fault=fault)
    model = write_model(tmp_path / "model", **changes)
    with pytest.raises(StageError, match=words):
        build_job(tmp_path / "job", model, quantization="int8_weight_only")
