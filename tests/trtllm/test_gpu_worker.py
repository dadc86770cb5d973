"""For operators: `pytest -m trtllm` on a GPU worker, against each real TensorRT-LLM there.

The model is seeded, so nothing is downloaded. With two or more GPUs, engines are built at TP 2.
A runtime that the worker lacks fails its tests; leave one out on purpose with `-k "not triton"`.
"""

import pytest

from enginesmith import fetch
from enginesmith.doctor.release import examine_release
from enginesmith.pipeline.stages.judge import read_report
from enginesmith.toolchains.trtllm.command import table_differences
from enginesmith.toolchains.trtllm.environment import known_pythons, probe
from enginesmith.toolchains.trtllm.versions import builds_engines, series_of
from tests.support.models import ALL_SEVEN, write_adapter, write_model
from tests.support.pipeline import run_build
from tests.trtllm.support import engineless_recipe, trtllm_recipe

pytestmark = [pytest.mark.trtllm, pytest.mark.system, pytest.mark.timeout(3600)]

NO_WORKER = "needs a GPU worker: ENGINESMITH_TRTLLM_PYTHONS names no TensorRT-LLM"
WIDTHS = {"hidden_size": 512, "intermediate_size": 1024}  # heads of 64, which every kernel has


@pytest.fixture(params=list(known_pythons()) or [None])
def worker(request):
    if request.param is None:
        is_asked_for = request.config.getoption("markexpr").strip() == "trtllm"
        (pytest.fail if is_asked_for else pytest.skip)(NO_WORKER)
    return probe(request.param)


@pytest.fixture
def installed(worker):
    if not builds_engines(worker.version):
        pytest.skip("this version of TensorRT-LLM builds no engines")
    return worker


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gpu") / "model", **WIDTHS)


@pytest.fixture
def build(installed, model, tmp_path, prefect_server):
    """Builds and publishes, which takes every blocking runtime's passing. Returns the report."""

    def run(**keys):
        target = {"version": installed.version, "gpu": installed.gpus[0].name}
        keys.setdefault("tp_size", min(2, len(installed.gpus)))
        job = run_build(trtllm_recipe(tmp_path, model, **target, **keys))
        assert job.summary.release
        return read_report(job.context.store, job.summary.report)

    return run


def test_the_flag_table_matches_the_builder(installed):
    assert table_differences(installed) == []


@pytest.mark.parametrize("runtime", ["python", "executor", "pytorch", "triton"])
def test_adapters_pass_in_cpp_and(runtime, installed, build, model, tmp_path):
    series = series_of(installed.version)
    if runtime == "pytorch" and series < (1, 0):
        pytest.skip("this version of TensorRT-LLM has no PyTorch backend to validate")
    is_fixed = series >= (1, 2)
    modules = ALL_SEVEN if is_fixed else ["q_proj", "o_proj", "gate_proj", "up_proj"]
    adapters = {
        name: write_adapter(tmp_path / name, model, seed, modules=modules)
        for seed, name in enumerate(["one", "two"], start=1)
    }
    # From 1.1 on, ModelRunner is not expected to split an adapter across ranks.
    layout = {"tp_size": 1} if runtime == "python" and series >= (1, 1) else {}
    report = build(adapters=adapters, runtimes=["cpp", runtime], **layout)
    assert report.runtimes[runtime].passed, report.runtimes[runtime].diagnosis
    findings = examine_release(fetch("tiny", tmp_path / "fetched").path)
    assert not [finding for finding in findings if finding.is_problem]


def test_int8_weights_pass(build):
    assert build(quantization="int8_weight_only").passed


def test_a_draft_passes_through_triton(build, tmp_path):
    draft = write_model(tmp_path / "draft", num_hidden_layers=1, **WIDTHS)
    report = build(draft={"model": str(draft)}, runtimes=["cpp", "triton"])
    assert report.runtimes["triton"].acceptance_rate is not None


def test_a_release_without_an_engine_passes_through_trtllm_serve(
    worker, model, tmp_path, prefect_server
):
    if series_of(worker.version) < (1, 2):
        pytest.skip("releases without an engine need TensorRT-LLM 1.2 or later")
    adapters = {
        name: write_adapter(tmp_path / name, model, seed)
        for seed, name in enumerate(["one", "two"], start=1)
    }
    keys = {"tp_size": min(2, len(worker.gpus)), "benchmark": {"requests": 8}}
    job = run_build(
        engineless_recipe(tmp_path, model, adapters, worker.version, worker.gpus[0].name, **keys)
    )
    assert read_report(job.context.store, job.summary.report).runtimes["openai"].passed
    findings = examine_release(fetch("tiny", tmp_path / "fetched").path)
    assert not [finding for finding in findings if finding.is_problem]
