"""Benchmarks of a real engine of the torch toolchain."""

import pytest

from enginesmith.bench.run import run_benchmark
from enginesmith.bench.settings import BenchSettings
from enginesmith.errors import StageError
from enginesmith.registry import Registry
from enginesmith.registry.manifest import Details
from enginesmith.store import StageOutput, open_store
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.embedded.session import EngineSession
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.cli import enginesmith, enginesmith_json

pytestmark = pytest.mark.integration

SMALL = {"requests": 20, "input_mean": 12, "output_mean": 6}


def run(bundle, workdir, **settings):
    toolchain = load_toolchain(ToolchainSettings())
    return run_benchmark(bundle, toolchain, BenchSettings(**SMALL, **settings), workdir)


def test_eight_task_ids_run_and_the_warm_up_is_not_counted(tiny_bundle, tmp_path, monkeypatch):
    batches, generate = [], EngineSession.generate

    def recorded(session, generations):
        batches.append((generations, generate(session, generations)))
        return batches[-1][1]

    monkeypatch.setattr(EngineSession, "generate", recorded)

    result = run(tiny_bundle, tmp_path, task_ids=8)

    _, *measured = batches
    assert [len(sent) for sent, _ in measured] == [8, 8, 4]
    assert len({generation.task_id for sent, _ in measured for generation in sent}) == 8
    tokens = sum(len(each.output_ids) for _, done in measured for each in done)
    seconds = sum(max(each.seconds for each in done) for _, done in measured)
    assert result.tokens_per_second == pytest.approx(tokens / seconds)
    latencies = sorted(1000 * each.seconds for _, done in measured for each in done)
    assert (result.latency_ms.p50, result.latency_ms.p99) == (latencies[9], latencies[19])


def test_task_ids_whose_weights_never_arrive_fail_the_run(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(EngineSession, "load_adapter", lambda *_: None)
    with pytest.raises(StageError, match="LoRA task 0 not found in cache"):
        run(tiny_bundle, tmp_path)


def test_the_command_measures_a_fetched_release(tiny_bundle, tmp_path):
    store = open_store()
    files = store.put("engine", "ab", tiny_bundle.root, StageOutput())
    details = Details(target=load_toolchain(ToolchainSettings()).target)
    registry = Registry(store)
    manifest = registry.publish("tiny", "cd", {"": files}, details)
    enginesmith("fetch", f"tiny@{manifest.id}", tmp_path / "a release")
    before = set(tmp_path.glob("a release/**/*"))

    result = enginesmith_json(
        "bench", "a release", "--requests", 3, "--output-mean", 4, "--output-stdev", 0, cwd=tmp_path
    )

    assert (result["tool"], result["task_ids"], result["output_tokens"]) == ("cpp runtime", 2, 12)
    assert set(tmp_path.glob("a release/**/*")) == before


@pytest.mark.parametrize(
    ("options", "message"), [((), "not a fetched release"), (("--task-ids", -1), "--task-ids: ")]
)
def test_the_command_refuses_bad_input(tmp_path, options, message):
    assert message in enginesmith("bench", tmp_path, *options, expect=2).stderr


def test_an_engine_is_measured_through_the_endpoint_if_asked(tiny_bundle, tmp_path, triton_wheel):
    result = run(tiny_bundle, tmp_path, runtime="openai", task_ids=3)
    assert (result.tool, result.requests, result.task_ids) == ("openai runtime", 20, 3)
    assert "runtime" not in BenchSettings().identity()  # so that earlier keys keep their values
