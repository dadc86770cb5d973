"""A release without an engine, from its recipe to OpenAI's client, against the stand-in."""

import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest

from enginesmith import fetch
from enginesmith.bench.run import run_benchmark
from enginesmith.bench.settings import BenchSettings
from enginesmith.cli.comparison import behaviour_text, compare_behaviour
from enginesmith.doctor.release import examine_release
from enginesmith.engine.runtime import Bundle
from enginesmith.errors import GateError, StageError
from enginesmith.pipeline.chain import stages_of
from enginesmith.pipeline.stages.judge import read_report
from enginesmith.registry import Registry, views
from enginesmith.serving.front.server import serve_front
from enginesmith.serving.trtllm_serve.backend import TrtllmServeBackend
from enginesmith.serving.trtllm_serve.server import serve_weights
from enginesmith.store import open_store
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.models import write_adapter
from tests.support.pipeline import attempt_build, planned, run_build
from tests.trtllm.standin import install_worker
from tests.trtllm.support import NEW, NEWEST, engineless_recipe, trtllm_recipe

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect_server")]

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def built(tmp_path_factory, tiny_model, tiny_adapters, _prefect_settings):
    """Builds and fetches a release for a version, once. Call it from a test."""
    releases = {}

    def get(version):
        if version not in releases:
            root = tmp_path_factory.mktemp("engineless")
            worker, store = install_worker(root / "worker", version), str(root / "store")
            with pytest.MonkeyPatch.context() as patch:
                for name, value in worker.env.items():
                    patch.setenv(name, value)
                recipe = engineless_recipe(
                    root, tiny_model, tiny_adapters, version, benchmark={"requests": 4}
                )
                job = run_build(recipe, store)
            fetched = fetch("tiny", root / "fetched", store=store)
            releases[version] = SimpleNamespace(
                worker=worker, store=store, job=job, recipe=recipe, fetched=fetched
            )
        return releases[version]

    return get


@pytest.fixture
def release(built, use, request):
    found = built(getattr(request, "param", NEWEST))
    use(found.worker)
    yield found
    found.worker.configure(fault=None)


@contextmanager
def client_of(release):
    with (
        serve_weights(release.fetched.path) as server,
        serve_front(server.release, TrtllmServeBackend(server)) as endpoint,
        openai.OpenAI(base_url=endpoint.url, api_key="none", max_retries=0) as client,
    ):
        yield client, server


@pytest.mark.parametrize("release", [NEW, NEWEST], indirect=True)
def test_it_passes_the_gate_and_holds_the_original_weights(release, tiny_model):
    job, worker, (path, manifest) = (
        release.job,
        release.worker,
        (release.fetched.path, release.fetched.manifest),
    )
    assert [job.summary.states[s] for s in ("convert", "build", "package")] == [
        "skipped",
        "skipped",
        "ran",
    ]
    judged = read_report(job.context.store, job.summary.report).runtimes
    assert list(judged) == ["openai"]
    assert judged["openai"].has_log_probs == (worker.version == NEWEST)
    assert judged["openai"].checks["mixed batch"].status == "passed"
    assert (path / "model/model.safetensors").read_bytes() == (
        tiny_model / "model.safetensors"
    ).read_bytes()
    assert not (path / "engine").exists()
    assert all(key.startswith("releases/tiny/") for key, _ in manifest.files().values())
    assert manifest.benchmark["tool"] == "openai runtime"
    assert {(call["dtype"], call["telemetry"]) for call in worker.calls("serve")} == {
        ("float16", False)
    }
    assert not [finding for finding in examine_release(path) if finding.is_problem]
    assert "ran" not in run_build(release.recipe, release.store).summary.states.values()


def test_other_limits_or_another_gpu_keep_the_weights_and_no_verdict(
    release, tiny_model, tiny_adapters, tmp_path
):
    before = release.job.results["package"].records
    toolchain = {
        "name": "tensorrt_llm",
        "version": NEWEST,
        "gpu": "H100-80GB",
        "backend": "pytorch",
    }
    for keys in ({"toolchain": toolchain}, {"build": "--max_seq_len 64"}):
        with planned(
            engineless_recipe(tmp_path, tiny_model, tiny_adapters, **keys), release.store
        ) as context:
            (package,) = (stage for stage in stages_of(context.plan) if stage.name == "package")
            assert package.outputs({})["model"].key == before["model"].key
            made, _ = package.run(context, {role: before[role] for role in ("model", "tokenizer")})
        assert made["trtllm-serve"].content != before["trtllm-serve"].content


def test_a_name_reaches_only_its_own_sources(release, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "training_data.json").write_text("[]")
    quick = {"suite": "none", "prompts": ["Hello"]}
    run_build(engineless_recipe(tmp_path, model, name="other", validate=quick), release.store)
    # A reader may get only what lies under its name.
    alone = shutil.copytree(f"{release.store}/releases/other", tmp_path / "store/releases/other")
    files = fetch("other", tmp_path / "fetched", store=alone.parent.parent).manifest.files()
    assert {path for path in files if path.startswith(("model/", "adapters/"))} == {
        "model/config.json",
        "model/model.safetensors",
    }


def test_it_is_measured_under_load(release, tmp_path):
    toolchain = load_toolchain(ToolchainSettings.of(release.fetched.manifest.target))
    settings = BenchSettings(concurrency=2, requests=2, rounds=1, output_mean=4, output_stdev=0)
    [level] = run_benchmark(Bundle(release.fetched.path), toolchain, settings, tmp_path).levels
    assert (level.concurrency, level.output_tokens) == (2, 8)
    assert 0 < level.ttft_ms.p50 < level.latency_ms.p50


def test_an_adapter_that_the_server_ignores_is_blocked(release, tiny_model, tmp_path):
    release.worker.configure(fault="adapter ignored")
    adapters = {"new": write_adapter(tmp_path / "new", tiny_model, 7)}
    job = attempt_build(engineless_recipe(tmp_path, tiny_model, adapters), release.store)
    assert isinstance(job.failure.error(), GateError)
    assert "adapter new" in job.failure.message
    assert Registry(open_store(release.store)).last("tiny").id == release.fetched.manifest.id


@pytest.mark.parametrize("release", [NEW], indirect=True)
def test_it_shares_a_channel_with_its_twin_and_is_compared_with_it(
    release, tiny_model, tiny_adapters, tmp_path
):
    options = {"build": "--max_batch_size 4 --max_seq_len 96", "benchmark": {"requests": 4}}
    recipe = trtllm_recipe(
        tmp_path, tiny_model, adapters=tiny_adapters, runtimes=["cpp"], **options
    )
    run_build(recipe, release.store)
    engine = fetch("tiny", tmp_path / "dest", store=release.store).manifest
    twin = fetch("tiny", tmp_path / "dest", store=release.store, backend="pytorch").manifest
    assert engine.target.has_engine
    assert twin.id == release.fetched.manifest.id
    assert not (tmp_path / "dest/engine").exists()

    compared = compare_behaviour(open_store(release.store).backend, engine, twin)
    answers, speed = compared["answers"], compared["speed"]
    assert (answers["old_runtime"], answers["new_runtime"]) == ("cpp", "openai")
    assert answers["identical"] == answers["compared"] > 30
    assert speed["differing_conditions"] == ["tool"]
    assert speed["figures"]["tokens_per_second"]["new"] == twin.benchmark["tokens_per_second"]
    assert "`benchmark: {runtime: openai}`" in "\n".join(behaviour_text(compared))
    assert {"stage build removed", "target.backend none -> pytorch"} <= set(
        views.comparison(engine, twin)["summary"]
    )


def test_requests_reach_it_whole_and_end_where_they_should(release):
    worker = release.worker
    with client_of(release) as (client, server):

        def complete(**extra):
            fields = {"temperature": 0, "return_token_ids": True, "ignore_eos": True} | extra
            return client.completions.create(
                model="tiny", prompt="Hello", max_tokens=40, extra_body=fields
            ).choices[0]

        ids = complete().token_ids
        for ignore_eos in (True, False):
            stopped = complete(stop_token_ids=[ids[1]], ignore_eos=ignore_eos, logprobs=0)
            assert (stopped.token_ids, stopped.finish_reason) == (ids[: ids.index(ids[1])], "stop")
            assert len(stopped.logprobs.token_logprobs) == len(stopped.token_ids)
        assert worker.calls("complete")[-1]["body"]["stop_token_ids"] == [2, 3, ids[1]]

        sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "seed": 3, "presence_penalty": 1}
        complete(**sampling)
        assert worker.calls("complete")[-1]["body"].items() >= sampling.items()

        worker.configure(fault="slow")
        aborts, endless = len(worker.calls("abort")), {"ignore_eos": True}
        with client.completions.create(
            model="tiny", prompt="Hi", max_tokens=90, stream=True, extra_body=endless
        ) as stream:
            next(iter(stream))
        deadline = time.monotonic() + 30
        while len(worker.calls("abort")) == aborts:
            assert time.monotonic() < deadline, "the request of a client that left was not aborted"
            time.sleep(0.05)

        worker.configure(fault="stream cut")
        with pytest.raises(openai.InternalServerError, match="broke the answer off"):
            complete()
        assert server.failure() is None
        worker.configure(fault="executor dead")
        assert "executor has failed" in server.failure()


@pytest.mark.parametrize("release", [NEW], indirect=True)
def test_what_1_2_would_ignore_is_refused(release):
    with client_of(release) as (client, _):
        for field, value in {"seed": 1, "frequency_penalty": 1, "logprobs": True}.items():
            with pytest.raises(openai.BadRequestError) as refusal:
                client.chat.completions.create(model="tiny", messages=HELLO, **{field: value})
            assert refusal.value.param == field
        client.chat.completions.create(model="tiny", messages=HELLO, seed=1, temperature=0)


def test_a_server_that_dies_while_loading_is_explained(release):
    release.worker.configure(fault="out of memory")
    with pytest.raises(StageError, match="The GPU ran out of memory"), client_of(release):
        pass


def test_serve_streams_chat_until_it_is_stopped(release):
    command = [sys.executable, "-m", "enginesmith", "serve", release.fetched.path]
    with subprocess.Popen(
        [*command, "--openai-port", "0", "--api-key", "key"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(
                found[0] for line in process.stdout if (found := re.search(r"http\S+/v1", line))
            )
            client = openai.OpenAI(base_url=url, api_key="key", max_retries=0)
            texts = {}
            for model in client.models.list():
                asked = {"model": model.id, "messages": HELLO, "temperature": 0, "max_tokens": 16}
                chunks = client.chat.completions.create(stream=True, **asked)
                texts[model.id] = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
                assert (
                    texts[model.id]
                    == client.chat.completions.create(**asked).choices[0].message.content
                )
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert list(texts) == ["tiny", "support", "tone"]
    assert len(set(texts.values())) == 3
