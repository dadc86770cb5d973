"""Five upstream failures, each a real fault in a real run. The gate is never told which."""

import json
import shutil
from functools import partial

import pytest
from rich.console import Console

from enginesmith.gate.render import terminal
from enginesmith.gate.run import GateJob, run_gate
from enginesmith.gate.settings import GateSettings
from enginesmith.runtimes import load_runtime
from enginesmith.serving.repository import write_template
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.settings import ToolchainSettings
from tests.drills import faults
from tests.drills.faults import Faulty
from tests.support.engines import build_bundle
from tests.support.models import write_model
from tests.support.serving import set_parameter

pytestmark = pytest.mark.system
needs_triton = pytest.mark.usefixtures("triton_wheel")

runtime = partial(load_runtime, target=load_toolchain(ToolchainSettings()).target)


@pytest.fixture
def drill(request, tmp_path, tiny_model):
    """Runs the gate, and requires that it blocks the second runtime and only that."""

    def run(title, bundle, healthy, faulty, settings=None, **job):
        report = run_gate(
            GateJob(
                bundle=bundle,
                runtimes=[healthy, faulty],
                settings=GateSettings(**settings or {"long_generation_tokens": 32}),
                workdir=tmp_path / "gate",
                reproduce=f"pytest tests/drills -s -k {request.node.name}",
                **{"model_dir": tiny_model} | job,
            )
        )
        print(f"\n\n{title}")
        Console(width=120, soft_wrap=True).print(terminal(report))
        assert report.runtimes[healthy.name].passed
        assert not report.runtimes[faulty.name].passed
        assert not report.passed
        return report

    return run


def test_2634_the_cpp_runtime_slices_an_adapter_wrongly(drill, tiny_bundle, tiny_adapters):
    report = drill(
        "TensorRT-LLM #2634: right in Python, garbage in C++",
        tiny_bundle,
        runtime("python"),
        Faulty(runtime("cpp"), faults.sliced_as_0_16),
        adapters=tiny_adapters,
    )
    (found,) = report.runtimes["cpp"].findings
    assert (report.verdict, found.cause, found.stage) == ("wrong", "adapter_sliced", "runtime")
    assert "as TensorRT-LLM 0.16's C++ runtime does" in found.summary
    assert report.runtimes["cpp"].checks["plain"].status == "passed"


@needs_triton
def test_445_triton_reads_with_the_drafts_tokenizer_and_no_bos(drill, tiny_model, tmp_path):
    draft = write_model(tmp_path / "draft", seed=7, num_hidden_layers=1)
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    bundle = build_bundle(tmp_path / "bundle", tiny_model, draft=draft)
    write_template(bundle, ServingSettings(), bundle.triton_template_dir, draft_tokens=4)
    set_parameter(bundle.triton_template_dir, "preprocessing", "tokenizer_dir", str(draft))
    set_parameter(bundle.triton_template_dir, "preprocessing", "add_special_tokens", "false")

    report = drill(
        "tensorrtllm_backend #445: with a draft, Triton answers differently",
        bundle,
        runtime("cpp"),
        runtime("triton"),
        draft_tokenizer=draft,
    )
    triton = report.runtimes["triton"]
    assert (report.verdict, triton.checks["speculative"].status) == ("wrong", "wrong")
    assert "the draft model's tokenizer, and its BOS token is missing" in triton.diagnosis


@needs_triton
def test_434_triton_stops_early_for_want_of_bos(drill, tiny_bundle, tiny_model, tmp_path):
    bundle = faults.copy_bundle(tiny_bundle, tmp_path / "bundle")
    model = shutil.copytree(tiny_model, tmp_path / "model")
    # A seeded model hardly ever picks a given id, so it needs many end ids to stop as real ones do.
    for folder in (model, bundle.tokenizer_dir):
        ends = {"eos_token_id": [2, 3, *range(200, 210)]}
        (folder / "generation_config.json").write_text(json.dumps(ends))
    shutil.rmtree(bundle.triton_template_dir, ignore_errors=True)
    write_template(bundle, ServingSettings(), bundle.triton_template_dir)
    set_parameter(bundle.triton_template_dir, "preprocessing", "add_special_tokens", "false")
    prompts = [f"Tell story number {number}." for number in range(8)]

    report = drill(
        "tensorrtllm_backend #434: Triton stops before the length asked for",
        bundle,
        runtime("cpp"),
        runtime("triton"),
        {"suite": "none", "prompts": prompts, "max_new_tokens": 64},
        model_dir=model,
    )
    cpp, triton = (each.checks["your prompts"].samples for each in report.runtimes.values())
    assert any(len(cut.pieces) < len(whole.pieces) for whole, cut in zip(cpp, triton, strict=True))
    assert [found.cause for found in report.runtimes["triton"].findings] == ["bos_missing"]


def test_2294_the_engine_needs_another_build_of_the_library(drill, tiny_bundle, tmp_path):
    bundle = faults.copy_bundle(tiny_bundle, tmp_path / "bundle")
    faults.link_against_another_library(bundle.engine_dir)
    report = drill(
        "TensorRT-LLM #2294: loads from Python, fails in native code",
        bundle,
        runtime("python"),
        runtime("cpp"),
    )
    (found,) = report.runtimes["cpp"].findings
    assert (report.verdict, found.cause) == ("could_not_run", "library_mismatch")
    assert "undefined symbol" in report.runtimes["cpp"].log


def test_1552_nobody_sends_the_adapters_weights(drill, tiny_bundle, tiny_adapters):
    report = drill(
        "TensorRT-LLM #1552: task 0 is not in the cache",
        tiny_bundle,
        runtime("python"),
        Faulty(runtime("cpp"), faults.weights_never_sent),
        adapters=tiny_adapters,
    )
    (found,) = report.runtimes["cpp"].findings
    assert found.cause == "adapter_not_sent"
    assert "task 0" in found.evidence
