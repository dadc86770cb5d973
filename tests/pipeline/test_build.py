"""The whole flow on a tiny model, with the real toolchain and the real gate."""

import json
import shlex
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import enginesmith
from enginesmith.errors import (
    EnginesmithError,
    GateError,
    InputError,
    IntegrityError,
    StageError,
    TransientError,
)
from enginesmith.gate import settings as gate_settings
from enginesmith.pipeline.preview import preview
from enginesmith.pipeline.stages.convert import Convert
from enginesmith.pipeline.stages.publish import publish
from enginesmith.store import Store
from enginesmith.toolchains.embedded import adapters
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from enginesmith.toolchains.embedded.toolchain import EmbeddedToolchain
from enginesmith.toolchains.estimates import Estimate
from tests.support.cli import enginesmith as command
from tests.support.cli import enginesmith_json
from tests.support.models import write_adapter
from tests.support.pipeline import (
    QUICK_GATE,
    attempt_build,
    planned,
    replace_engine,
    run_build,
    write_recipe,
)

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect_server")]
with_and_without_a_server = pytest.mark.parametrize("flow", ["build_planned", "build_unreported"])


def ran(job):
    assert set(job.summary.states.values()) <= {"ran", "cached", "skipped"}
    return {stage for stage, state in job.summary.states.items() if state == "ran"}


def latest(job):
    return job.context.registry.current(job.plan.name, "latest", job.plan.target)


def test_small_runtimes_answer_side_by_side_and_their_time_counts_once(
    tiny_model, tmp_path, monkeypatch
):
    both_answer, run = threading.Barrier(2), EmbeddedRuntime.run

    def together(*arguments):
        both_answer.wait(120)
        return run(*arguments)

    monkeypatch.setattr(EmbeddedRuntime, "run", together)
    monkeypatch.setattr("enginesmith.pipeline.stages.runtime.free_memory_bytes", lambda: 16 << 30)
    gate = QUICK_GATE | {"runtimes": ["python", "cpp"]}
    results = run_build(write_recipe(tmp_path, tiny_model, validate=gate)).results
    records = results["judge"].records
    seconds = {role: record.meta["timing"]["wall_seconds"] for role, record in records.items()}
    apart = seconds["recordings/python"] + seconds["recordings/cpp"]
    assert seconds["validation"] - results["judge"].seconds < 0.8 * apart


def test_no_work_is_done_twice(tiny_model, tmp_path, minio_location):
    model = shutil.copytree(tiny_model, tmp_path / "my model")
    (model / "LICENSE").write_text("Terms")
    adapter = write_adapter(tmp_path / "adapter", model, seed=1)

    def build(**keys):
        recipe = write_recipe(tmp_path, model, adapters={"support": str(adapter)}, **keys)
        with planned(recipe, minio_location) as job:
            expected = preview(job)
        job = run_build(recipe, minio_location)
        assert ran(job) == {stage for stage, s in expected["stages"].items() if s == "run"}
        assert latest(job).id == job.summary.release
        return job, expected["reasons"]

    first, _ = build()
    assert ran(first) == {"download", "convert", "build", "lora", "validate", "publish"}
    again, _ = build()
    assert (ran(again), again.summary.release) == (set(), first.summary.release)

    larger, reasons = build(build={"max_batch_size": 16})
    assert ran(larger) == {"build", "validate", "publish"}
    assert "max_batch_size 8 -> 16" in reasons["build"]

    back, _ = build()
    assert (ran(back), back.summary.release) == (set(), first.summary.release)

    write_adapter(adapter, model, seed=2)
    assert ran(build()[0]) == {"lora", "validate", "publish"}

    dest = enginesmith.fetch("tiny", tmp_path / "dest", store=minio_location).path
    assert (dest / "licenses" / "model" / "LICENSE").read_text() == "Terms"
    for name in ("engine/rank1.safetensors", "tokenizer/tokenizer.json", "report.html"):
        assert (dest / name).is_file()
    assert (dest / "adapters" / "support" / "model.lora_weights.npy").is_file()
    timings = json.loads((dest / "manifest.json").read_text())["timings"]
    assert timings.keys() == {"download", "convert", "build", "lora", "validate"}
    assert timings["validate"]["wall_seconds"] > 0


def test_a_wrong_engine_is_not_published_nor_judged_twice(
    tiny_model, tiny_adapters, tmp_path, monkeypatch, caplog
):
    good = run_build(write_recipe(tmp_path, tiny_model))
    recipe = write_recipe(tmp_path, tiny_model, adapters={"a": str(tiny_adapters["tone"])})
    with monkeypatch.context() as fault:
        fault.setattr(adapters, "split_for_rank", lambda *_: [])
        failed = attempt_build(recipe)
    cause, *_, last = failed.failure.message.splitlines()
    assert "not applied" in cause
    assert f"latest stays at tiny@{good.summary.release[:12]}" in last
    logged = [each for each in caplog.records if each.name.startswith("prefect.")]
    assert sum("not applied" in each.getMessage() for each in logged) == 1
    assert not any(each.exc_info for each in logged)

    named = shlex.split(last.partition("Report and logs: enginesmith ")[2])
    exported = enginesmith_json(*named, "-o", tmp_path / "out")
    assert (exported["report"], exported["release"]) == (str(tmp_path / "out/report.html"), None)
    assert "not applied" in Path(exported["report"]).read_text()
    assert (tmp_path / "out/summary.md").read_text().startswith("## Failed in `judge`")
    assert (tmp_path / "out/logs/cpp/cpp.log").is_file()

    result = enginesmith_json("build", recipe, expect=1)
    assert (result["release"], result["stages"]["validate"]) == (None, "failed")
    assert result["stages"]["publish"] == "skipped"
    assert "--revalidate" in result["error"]
    assert "not applied" in Path(result["report"]).read_text()
    assert "A build would fail" in enginesmith_json("plan", recipe)["warnings"][0]
    assert latest(good).id == good.summary.release

    assert ran(run_build(recipe, revalidate=True)) == {"validate", "publish"}


def test_a_runtime_that_could_not_run_blocks_and_is_tried_again(tiny_model, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, tiny_model)
    with monkeypatch.context() as fault:
        fault.setattr("enginesmith.toolchains.embedded.ranks._WORKER", "a_missing_module")
        with pytest.raises(GateError, match="cpp"):
            run_build(recipe)
    assert ran(run_build(recipe)) == {"validate", "publish"}


def test_a_revoked_release_does_not_come_back_by_itself(tiny_model, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, tiny_model)
    first = run_build(recipe)
    first.context.registry.revoke("tiny", first.summary.release, "bad answers")
    assert "revoked: bad answers" in command("build", recipe, expect=1).stderr
    assert "revoked: bad answers" in enginesmith_json("report", "tiny")["failure"]

    with monkeypatch.context() as upgrade:  # a new release key, but nobody asked for one
        newer = {"judge": 10**6, "a_new_setting": True}
        identity = gate_settings.identity
        upgrade.setattr(gate_settings, "identity", lambda settings: identity(settings) | newer)
        with pytest.raises(GateError, match="revoked: bad answers"):
            run_build(recipe)

    build = EmbeddedToolchain.build

    def without_compiling_again(toolchain, job):
        assert job.fresh
        build(toolchain, replace(job, fresh=False))

    monkeypatch.setattr(EmbeddedToolchain, "build", without_compiling_again)
    rebuilt = run_build(recipe, rebuild=True)
    assert ran(rebuilt) == {"build", "validate", "publish"}
    assert latest(rebuilt).id == rebuilt.summary.release != first.summary.release

    a100 = {"name": "tensorrt_llm", "version": "1.2.1", "gpu": "A100-80GB"}
    with pytest.raises(InputError, match="torch"):
        run_build(write_recipe(tmp_path, tiny_model, toolchain=a100))


def test_a_corrupt_checkpoint_is_made_again(tiny_model, tmp_path):
    first = run_build(write_recipe(tmp_path, tiny_model))
    checkpoint = first.results["convert"].records["checkpoint"]
    file = first.context.store.materialize(checkpoint) / "rank0.safetensors"
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[::-1])
    healed = run_build(write_recipe(tmp_path, tiny_model, build={"max_batch_size": 2}))
    assert ran(healed) == {"convert", "build", "validate", "publish"}


@with_and_without_a_server
def test_only_a_passing_fault_is_retried(tiny_model, tmp_path, monkeypatch, flow):
    faults = [InputError("for good"), TransientError("for now")]

    def build(*_):
        raise faults.pop()

    monkeypatch.setattr(EmbeddedToolchain, "build", build)
    with pytest.raises(InputError, match="for good"):
        run_build(write_recipe(tmp_path, tiny_model), flow=flow)


@with_and_without_a_server
def test_a_stage_that_overruns_fails_with_its_name_and_its_log(
    tiny_model, tmp_path, monkeypatch, flow
):
    def slow(*_, **__):
        for _ in range(600):  # pytest holds the alarm signal, so one long sleep would not be cut
            time.sleep(0.1)

    needs = Estimate(disk_bytes=0, memory_bytes=0, timeout_seconds=1, gpus=0)
    monkeypatch.setattr(Convert, "resources", needs)
    monkeypatch.setattr(f"{Convert.__module__}.convert_checkpoint", slow)
    summary = attempt_build(write_recipe(tmp_path, tiny_model), flow=flow).summary
    assert summary.failure.headline == "The stage 'convert' did not finish in 1 s."
    assert list(summary.states.values())[:3] == ["ran", "failed", "skipped"]
    report = Path(enginesmith_json("report", "tiny")["report"])
    assert report.read_text().startswith("## Failed in `convert`")
    assert "making tokenizer" in (report.parent / "logs" / "download.log").read_text()


def test_finished_work_survives_lost_kernel_timings_and_a_judge_that_fails(
    tiny_model, tmp_path, monkeypatch
):
    build, put = EmbeddedToolchain.build, Store.put

    def build_with_timings(toolchain, job):
        build(toolchain, job)
        job.timing_cache.write_text("timings")

    def put_unless_timings(store, kind, *arguments, **options):
        if kind in ("timing", "verdict"):
            raise StageError(f"no room for the {kind}")
        return put(store, kind, *arguments, **options)

    recipe = write_recipe(tmp_path, tiny_model)
    with monkeypatch.context() as fault:
        fault.setattr(EmbeddedToolchain, "build", build_with_timings)
        fault.setattr(Store, "put", put_unless_timings)
        assert "no room for the verdict" in attempt_build(recipe).failure.message
    run = run_build(recipe)
    assert run.finished == ["judge", "publish"]

    # That verdict publishes no other engine, not even one that has the same key.
    records = run.results["judge"].records | {"engine": replace_engine(run, tmp_path)}
    with pytest.raises(IntegrityError, match="other files"):
        publish(run.context, records)


def test_a_release_that_fails_revalidation_cannot_be_promoted(
    tiny_model, tiny_adapters, tmp_path, monkeypatch
):
    recipe = write_recipe(tmp_path, tiny_model, adapters={"a": str(tiny_adapters["tone"])})
    first = run_build(recipe)
    registry, release = first.context.registry, first.summary.release
    monkeypatch.setattr(adapters, "split_for_rank", lambda *_: [])
    monkeypatch.setattr(gate_settings, "JUDGE_VERSION", 10**6)  # so also under a later gate
    with pytest.raises(GateError, match=f"tiny@{release[:12]} holds these files"):
        run_build(recipe, revalidate=True)
    with pytest.raises(EnginesmithError, match="not applied"):
        registry.promote("tiny", [release], "prod")


def test_a_merged_adapter_and_a_benchmark(tiny_model, tiny_adapters, tmp_path):
    lengths = {"input_mean": 8, "input_stdev": 2, "output_mean": 4, "output_stdev": 1}
    recipe = write_recipe(
        tmp_path,
        tiny_model,
        adapters={"tone": {"source": str(tiny_adapters["tone"]), "merge": True}},
        benchmark={"requests": 4, "max_slowdown_percent": 50, **lengths},
    )
    job = run_build(recipe)
    assert ran(job) == {"download", "convert", "build", "validate", "benchmark", "publish"}
    assert not any(path.startswith("adapters/") for path in job.publication.release.files())
    assert job.publication.release.benchmark["tokens_per_second"] > 0
