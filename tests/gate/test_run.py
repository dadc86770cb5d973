"""Which verdicts block, and which are kept."""

import hashlib
import shutil
from dataclasses import replace

import pytest

from enginesmith.errors import InputError
from enginesmith.gate import prompts
from enginesmith.gate.run import pending_groups
from enginesmith.gate.settings import GateSettings
from enginesmith.model.config import read_model
from enginesmith.pipeline.provenance import other_weights
from tests.drills import faults
from tests.gate.support import (
    Dead,
    Edited,
    Gate,
    Native,
    Verdicts,
    causes,
    describe_engine,
    eager,
    faulty,
    uncompiled,
)
from tests.support.models import FIXTURES, write_adapter

ONE = {"suite": "none", "prompts": ["Is the sky blue?"], "max_new_tokens": 8}
DIGESTS = {
    "engine": "e",
    "model": "m",
    "serving": "s",
    "adapters/support": "a",
    "adapters/tone": "b",
}


def checks_run(runtime):
    return {id_.rpartition("/")[0] for asked in runtime.asked for id_ in asked}


def test_only_what_changed_runs_again(gate):
    verdicts = Verdicts()

    def rerun(changed, settings=ONE, name="python", **traits):
        runtime = eager(name, **traits)
        report = gate(runtime, settings=settings, verdicts=verdicts, digests=DIGESTS | changed)
        assert report.passed
        assert len(report.runtimes[name].checks) == 4
        return checks_run(runtime)

    everything = {"your prompts", "adapter support", "adapter tone", "mixed batch"}
    assert rerun({}) == everything
    assert rerun({}, ONE | {"timeout_seconds": 900, "runtimes": ["python"]}) == set()
    assert rerun({"adapters/tone": "new"}) == {"adapter tone", "mixed batch"}
    assert rerun({"serving": "new"}) == set()
    assert rerun({"engine": "new"}) == everything
    assert rerun({}, ONE | {"tolerance": 2}) == everything
    assert rerun({}, name="triton", takes_text=True) == everything
    assert rerun({"serving": "new"}, name="triton", takes_text=True) == everything


def test_a_pass_does_not_outlive_its_requests_or_its_runtime(gate, monkeypatch):
    job, verdicts = replace(gate.job, adapters={}), Verdicts()

    def key(**traits):
        (found,) = pending_groups(job, eager(**traits), verdicts)
        return found

    first = key()
    assert key() == first != key(installed_version=lambda: "2.64.0")
    monkeypatch.setattr(prompts, "PLAIN", (*prompts.PLAIN, "One more prompt"))
    assert key() != first


def test_a_wrong_verdict_is_kept_with_its_diagnosis(gate):
    verdicts, options = Verdicts(), {"settings": ONE, "digests": DIGESTS}
    first = gate(faulty(faults.adapter_scaled, 0), verdicts=verdicts, **options)
    second = gate(Dead("python", "must not run"), verdicts=verdicts, **options)
    assert (second.verdict, second.reason()) == ("wrong", first.reason())


def test_could_not_run_blocks_and_is_never_kept(gate):
    verdicts = Verdicts()
    report = gate(Dead("cpp", "crashed with SIGSEGV"), verdicts=verdicts, reproduce="make again")
    assert (report.verdict, report.passed, verdicts) == ("could_not_run", False, {})
    assert "SIGSEGV" in report.reason()
    assert "make again" in report.reason()


def test_an_unreadable_verdict_is_judged_again(gate):
    verdicts = Verdicts()
    gate(eager(), settings=ONE, verdicts=verdicts, adapters={})
    verdicts.update({key: {"checks": 3} for key in verdicts})
    runtime = eager()
    assert gate(runtime, settings=ONE, verdicts=verdicts, adapters={}).passed
    assert checks_run(runtime) == {"your prompts"}


def test_an_advisory_runtime_must_run_but_may_answer_wrongly(gate):
    report = gate(eager(), Dead("pytorch", "no such backend", advisory=True), settings=ONE)
    assert report.verdict == "could_not_run"
    assert "no such backend" in report.reason()

    def backwards(_, answer):
        return {"output_ids": answer.output_ids[::-1]}

    report = gate(eager(), eager("pytorch", backwards, advisory=True), settings=ONE)
    assert (report.passed, report.runtimes["pytorch"].verdict) == (True, "wrong")


def test_a_crash_after_the_last_answer_blocks(gate):
    class DiesAtExit(Edited):
        def run(self, *arguments):
            return super().run(*arguments).model_copy(update={"failure": "crashed with SIGSEGV"})

    verdicts = Verdicts()
    report = gate(DiesAtExit(eager()), settings=ONE, verdicts=verdicts)
    assert (report.verdict, verdicts) == ("could_not_run", {})
    assert "SIGSEGV" in report.reason()


def test_a_group_that_is_wrong_and_then_fails_replaces_an_earlier_pass(gate):
    def spoiled(request, answer):
        if request.id == "long prompt/1":
            return {"finish_reason": "error", "error": "it died"}
        return {"output_ids": answer.output_ids[::-1]}

    verdicts = Verdicts()
    assert gate(eager(edit=spoiled), verdicts=verdicts, adapters={}).verdict == "wrong"
    assert gate(eager(), verdicts=verdicts, adapters={}).verdict == "wrong"


def test_a_mixed_batch_that_does_not_show_an_adapter_is_no_pass(tiny_model, tmp_path):
    adapters = {"idle": write_adapter(tmp_path / "idle", tiny_model, gain=0)}
    bundle = uncompiled(tmp_path / "bundle", tiny_model, adapters, tp_size=1)
    report = Gate(bundle, tiny_model, tmp_path, adapters=adapters)(eager(), settings=ONE)
    mixed = report.runtimes["python"].checks["mixed batch"]
    assert (mixed.status, "idle" in mixed.detail) == ("skipped", True)


def test_a_release_needs_a_runtime_that_executes_the_engine(gate):
    runtime = eager(executes_engine=False)
    assert gate(runtime, settings=ONE).verdict == "could_not_run"
    assert gate(runtime, settings=ONE, for_release=False).passed


@pytest.mark.parametrize(("drafted", "status"), [(4, "passed"), (0, "not_shown")])
def test_speculation_is_judged_and_its_acceptance_reported(tiny_model, tmp_path, drafted, status):
    def counts(request, answer):
        return {"drafted_tokens": drafted * request.speculate, "accepted_tokens": request.speculate}

    bundle = describe_engine(tmp_path, tiny_model)
    (tmp_path / "draft").mkdir()
    runtime = Edited(Native(tiny_model, "float16"), counts, speculates=True)
    native = Gate(bundle, tiny_model, tmp_path)(runtime, settings=ONE).runtimes["native"]
    assert native.checks["speculative"].status == status
    assert native.acceptance_rate == (0.25 if drafted else None)


def test_a_reference_that_does_not_load_blocks(gate, tiny_model, tmp_path):
    damaged = shutil.copytree(tiny_model, tmp_path / "model")
    with faults.edited_config(damaged) as config:
        config["num_hidden_layers"] += 1
    verdicts = Verdicts()
    report = gate(eager(), settings=ONE, model_dir=damaged, verdicts=verdicts)
    assert (report.verdict, causes(report), verdicts) == ("could_not_run", ["reference_failed"], {})
    assert "lack 9 tensors" in report.reason()


def test_a_prompt_too_long_is_refused_before_any_runtime_starts(gate):
    runtime = eager()
    with pytest.raises(InputError, match=r"prompt 1 has 301 tokens.*python runtime takes at most"):
        gate(runtime, settings={"prompts": ["x" * 300]})
    assert runtime.asked == []


@pytest.mark.parametrize("model", ["mistral", "llama-tied-llama3rope"])
def test_the_long_prompt_passes_the_models_own_boundaries(model, tmp_path):
    folder = FIXTURES / "models" / model
    spec, settings = read_model(folder), GateSettings(long_prompt_tokens=4)
    job = replace(Gate(describe_engine(tmp_path, folder), folder, tmp_path).job, settings=settings)
    (base,) = pending_groups(job, eager(), None).values()
    assert len(base.requests[-1].prompt_ids) > (spec.sliding_window or spec.original_max_positions)


def test_another_original_than_the_releases_is_named(gate, tiny_adapters):
    weights = "adapter_model.safetensors"
    digest = hashlib.sha256((tiny_adapters["support"] / weights).read_bytes()).hexdigest()
    built_from = {"location": "s3://b/support", "key": "k" * 64, "sha256": {weights: digest}}
    assert other_weights(built_from, tiny_adapters["support"]) is None
    report = gate(
        eager(),
        settings=ONE,
        adapters={"support": tiny_adapters["tone"]},
        mismatch=lambda _: other_weights(built_from, tiny_adapters["tone"]),
    )
    assert causes(report) == ["other_original"]
    assert f"The manifest has {digest[:12]}, from s3://b/support" in report.reason()
