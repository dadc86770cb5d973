"""The whole flow, and `validate`, through the production toolchain at TP 2."""

import json
import subprocess

import pytest

from enginesmith import fetch
from enginesmith.checkpoint import convert_checkpoint
from enginesmith.errors import GateError, InputError
from enginesmith.pipeline.chain import keys_of
from enginesmith.pipeline.progress import read_progress
from enginesmith.pipeline.stages.build import Build
from enginesmith.pipeline.stages.convert import Convert
from enginesmith.pipeline.stages.judge import Judge, read_report
from enginesmith.registry import Registry
from enginesmith.store import open_store
from tests.support.cli import enginesmith, enginesmith_json
from tests.support.models import write_adapter
from tests.support.pipeline import attempt_build, planned, run_build
from tests.trtllm.support import NEW, OLD, toolchain, trtllm_recipe

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect_server")]

ENGINE_RUNTIMES = ["python", "cpp", "executor"]


def verdicts(job):
    return {
        name: result.passed
        for name, result in read_report(job.context.store, job.summary.report).runtimes.items()
    }


def test_1_2_publishes_what_its_runtimes_pass(
    use, native_worker, tiny_model, tiny_adapters, tmp_path, monkeypatch
):
    worker = use(native_worker(NEW))
    builds = len(worker.calls("build"))
    runtimes = ["cpp", "executor", "pytorch"]
    options = {"adapters": tiny_adapters, "runtimes": runtimes, "benchmark": {"requests": 4}}
    job = run_build(trtllm_recipe(tmp_path, tiny_model, **options))
    assert verdicts(job) == dict.fromkeys(runtimes, True)

    manifest = fetch("tiny", tmp_path / "fetched").manifest
    assert manifest.target == toolchain().target
    assert manifest.environment == toolchain().measure()
    assert manifest.limits["max_num_tokens"] == 4 * 96  # the builder's cap, not the default
    assert manifest.benchmark["tokens_per_second"] > 0
    assert {"engine/rank0.engine", "engine/rank1.engine"} <= manifest.files().keys()
    assert enginesmith_json("doctor", tmp_path / "fetched")["loads"]

    retrained = {**tiny_adapters, "tone": write_adapter(tmp_path / "retrained", tiny_model, 9)}
    recipe = trtllm_recipe(tmp_path, tiny_model, adapters=retrained, runtimes=["cpp"])
    assert run_build(recipe).summary.states["build"] == "cached"
    assert len(worker.calls("build")) == builds + 1

    run_build(trtllm_recipe(tmp_path, tiny_model, build="--max_seq_len 64"))
    assert worker.calls("build")[-1]["timing_cache"] == "NVIDIA A100-SXM4-80GB"

    monkeypatch.setenv("ENGINESMITH_TRTLLM_PYTHONS", "{}")  # a hit needs no GPU worker
    stages = enginesmith_json("build", trtllm_recipe(tmp_path, tiny_model, **options))["stages"]
    assert "ran" not in stages.values()


def test_0_16_is_blocked_with_the_modules_at_risk_and_passes_without_them(
    use, native_worker, tiny_model, tiny_adapters, tmp_path
):
    use(native_worker(OLD))
    options = {"version": OLD, "runtimes": ENGINE_RUNTIMES}
    at_risk = {"support": tiny_adapters["support"]}
    job = attempt_build(trtllm_recipe(tmp_path, tiny_model, adapters=at_risk, **options))
    assert isinstance(job.failure.error(), GateError)
    assert verdicts(job) == {"python": True, "cpp": False, "executor": False}
    for module in ("k_proj", "v_proj", "down_proj"):
        assert module in " ".join(job.plan.warnings)
    assert "k, v and down_proj" in job.failure.message
    assert not Registry(open_store()).catalog("tiny").releases

    modules = ["q_proj", "o_proj", "gate_proj", "up_proj"]
    adapters = {
        "safe": write_adapter(tmp_path / "safe", tiny_model, modules=modules),
        "support": {"source": str(tiny_adapters["support"]), "merge": True},
    }
    job = run_build(trtllm_recipe(tmp_path, tiny_model, adapters=adapters, **options))
    assert verdicts(job) == dict.fromkeys(ENGINE_RUNTIMES, True)
    assert "At risk" not in " ".join(job.plan.warnings)
    assert job.summary.release


def test_a_quantized_engine_has_its_own_keys_and_the_same_gate(new_worker, tiny_model, tmp_path):
    worker = new_worker()
    (tmp_path / "samples.txt").write_text("first sample\nsecond sample\n")
    quantization = {"method": "int8_weight_only", "kv_cache": "int8", "calibration": "samples.txt"}
    job = run_build(trtllm_recipe(tmp_path, tiny_model, quantization=quantization))
    assert verdicts(job) == {"python": True, "cpp": True}
    assert worker.calls("convert")[0]["calibration"] == ["first sample", "second sample"]

    # The gate needs the checkpoint, also after gc took it and left the engine.
    recipe = trtllm_recipe(tmp_path, tiny_model, quantization=quantization)
    with planned(recipe, revalidate=True) as context:
        convert, build = Convert(context.plan), Build(context.plan)
        records = read_progress(context).records
        assert not convert.has_work(context, records)
        assert not build.has_work(context, records)
        collected = {role: record for role, record in records.items() if role != "checkpoint"}
        assert convert.has_work(context, collected)
        assert not convert.has_work(context, collected | {"validation": records["engine"]})
        assert "convert" in Judge(context.plan).reads  # so the step's disk has room for it

        assert not build.run(context, records).ran
        recalibrated = records["checkpoint"].model_copy(update={"files": {}})
        assert build.has_work(context, records | {"checkpoint": recalibrated})
        built_from_another = records["engine"].model_copy(update={"meta": {"checkpoint": "other"}})
        assert build.run(context, records | {"engine": built_from_another}).ran

    (tmp_path / "samples.txt").write_text("other samples\n")
    for other in (quantization, None):
        with planned(trtllm_recipe(tmp_path, tiny_model, quantization=other)) as later:
            assert keys_of(later.plan)["checkpoint"] != keys_of(job.plan)["checkpoint"]


def test_a_4_bit_engine_is_judged_against_its_own_checkpoint(new_worker, tiny_model, tmp_path):
    (tmp_path / "samples.txt").write_text("a sample\n")
    quantization = {"method": "int4_weight_only", "kv_cache": "int8", "calibration": "samples.txt"}
    recipe = trtllm_recipe(tmp_path, tiny_model, quantization=quantization)

    def judged(**worker):
        new_worker(**worker)
        job = attempt_build(recipe, revalidate=True)
        return read_report(job.context.store, job.summary.report)

    healthy = judged()
    assert healthy.passed, healthy.reason()
    assert healthy.quantization.loss.kl_divergence > 0.01
    faulty = judged(fault="one scale halved").runtimes
    assert faulty["cpp"].verdict == "wrong"  # by its tokens: ModelRunnerCpp gives nothing else
    (found,) = faulty["python"].findings
    assert (found.cause, found.layer, found.block) == ("wrong_block", 1, "mlp")


def test_another_architecture_goes_through_the_vendor_converter(new_worker, tmp_path):
    import torch
    from transformers import Phi3Config, Phi3ForCausalLM

    torch.manual_seed(0)
    config = Phi3Config(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=2,
    )
    Phi3ForCausalLM(config).half().save_pretrained(tmp_path / "phi")
    worker = new_worker()
    job = run_build(trtllm_recipe(tmp_path, tmp_path / "phi"))
    assert verdicts(job) == {"python": True, "cpp": True}
    assert len(worker.calls("convert")) == 2


@pytest.mark.parametrize(
    ("worker", "words"),
    [
        (None, "no TensorRT-LLM 1.2.1"),
        ({"gpu_count": 0}, "needs an NVIDIA GPU"),
        ({"gpu_count": 1}, "2 ranks need one GPU each"),
        ({"gpu": "A10"}, "this worker has the A10"),
        ({"native": False}, "The executor runtime cannot run here"),
    ],
)
def test_a_missing_toolchain_or_gpu_stops_the_run_before_any_work(
    worker, words, new_worker, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("ENGINESMITH_TRTLLM_PYTHONS", "{}")
    if worker:
        new_worker(**worker)
    recipe = trtllm_recipe(tmp_path, tiny_model, runtimes=["cpp", "executor"])
    assert words in enginesmith("build", recipe, expect=2).stderr
    with planned(recipe) as job:
        assert job.store.lookup("checkpoint", keys_of(job.plan)["checkpoint"]) is None
    with pytest.raises(InputError, match="no release"):
        fetch("tiny", tmp_path / "fetched")


def test_validate_judges_an_engine_built_by_hand(new_worker, tiny_model, tiny_adapters, tmp_path):
    worker, adapter = new_worker(OLD), tiny_adapters["support"]
    (tmp_path / "checkpoint").mkdir()
    convert_checkpoint(tiny_model, tmp_path / "checkpoint", dtype="float16", tp_size=2, pp_size=1)
    builder = [worker.python, "-m", "tensorrt_llm.commands.build", "--lora_dir", adapter]
    flags = "--checkpoint_dir checkpoint --output_dir engine --lora_plugin auto --max_seq_len 96"
    subprocess.run([*builder, *flags.split()], cwd=tmp_path, check=True)

    command = ["validate", "engine", "--model", tiny_model, "--adapter", f"support={adapter}"]
    report = enginesmith_json(*command, cwd=tmp_path, expect=1)
    assert report["runtimes"]["python"]["passed"]
    assert not report["runtimes"]["cpp"]["passed"]
    assert "down_proj" in report["runtimes"]["cpp"]["diagnosis"]

    elsewhere = {"ENGINESMITH_TRTLLM_PYTHONS": json.dumps({NEW: str(worker.python)})}
    refusal = enginesmith(*command, cwd=tmp_path, expect=2, env=elsewhere)
    assert "no TensorRT-LLM 0.16.0, only 1.2.1" in refusal.stderr
