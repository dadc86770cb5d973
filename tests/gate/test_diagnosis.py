"""Real faults in real runs, each blocked and named."""

import shutil

import pytest

from enginesmith.gate.judge.rules import Judge
from enginesmith.gate.prompts import CHAT, NON_ASCII, PromptWriter
from enginesmith.gate.render import markdown
from tests.drills import faults
from tests.gate.support import (
    Dead,
    Gate,
    Native,
    causes,
    describe_engine,
    eager,
    faulty,
    uncompiled,
)
from tests.support.models import FIXTURES, write_adapter

pytestmark = pytest.mark.integration

FEW = {"suite": "none", "prompts": ["Is the sky blue?", "Tell me", [1, 17, 42], "Zürich, 1850:"]}


@pytest.fixture
def one_adapter(tiny_adapters):
    return {"settings": FEW, "adapters": {"support": tiny_adapters["support"]}}


@pytest.mark.parametrize(
    ("runtime", "cause", "words"),
    [
        (faulty(faults.adapter_scaled, 0), "adapter_not_applied", "base model"),
        (faulty(faults.adapter_scaled, 0.5), "adapter_scale", "0.5 times"),
        (faulty(faults.adapter_scaled, 1.3), "adapter_scale", "1.3 times"),
        (faulty(faults.adapter_scaled, 0, module="k_proj"), "adapter_module_lost", "k_proj"),
        (faulty(faults.adapter_scaled, 0, layer=1), "adapter_layer_lost", "layer 1"),
        (faulty(faults.rank_0_slice_everywhere), "adapter_sliced", "rank 0's slice"),
        (faulty(faults.sliced_as_0_16, faults.DOWN), "adapter_sliced", "divided by TP twice"),
        (faulty(faults.sliced_as_0_16, faults.ATTENTION), "adapter_sliced", "k and v taken"),
        (faulty(faults.adapter_scaled, -2, layer=0), "unexplained", "unexplained"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_fault_is_named(gate, one_adapter, runtime, cause, words):
    report = gate(runtime, **one_adapter)
    assert (report.verdict, causes(report)) == ("wrong", [cause])
    assert words in report.runtimes["python"].diagnosis
    assert report.runtimes["python"].checks["your prompts"].status == "passed"


def test_another_adapters_weights_are_named(gate):
    report = gate(faulty(faults.other_weights_sent, "tone"), settings=FEW)
    assert causes(report) == ["wrong_adapter"]
    assert "'tone'" in report.runtimes["python"].diagnosis
    assert report.runtimes["python"].checks["adapter tone"].status == "passed"


def test_a_missing_adapter_is_not_taken_for_a_faint_one(
    tiny_model, tiny_adapters, tmp_path, monkeypatch
):
    # As after a noisy run, where the first suspect that fits does not end the search.
    monkeypatch.setattr(Judge, "is_unusual", lambda *_: True)
    adapters = {"support": tiny_adapters["support"]}
    for seed in range(6):
        adapters[f"faint{seed}"] = write_adapter(tmp_path / str(seed), tiny_model, seed, gain=5e-4)
    bundle = uncompiled(tmp_path / "bundle", tiny_model, adapters, "bfloat16", tp_size=1)
    gate = Gate(bundle, tiny_model, tmp_path, adapters=adapters)
    found = causes(gate(faulty(faults.adapter_scaled, 0), settings=FEW | {"max_new_tokens": 32}))
    assert "adapter_not_applied" in found
    assert "wrong_adapter" not in found


def test_a_fault_that_needs_a_mixed_batch_is_found_there(gate, one_adapter):
    report = gate(faulty(faults.one_adapter_per_batch), **one_adapter)
    wrong = [c.name for c in report.runtimes["python"].checks.values() if c.status != "passed"]
    assert (wrong, causes(report)) == (["mixed batch"], ["wrong_adapter"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prompt_ids": lambda ids: ids[1:]}, "bos_missing"),
        ({"prompt_ids": lambda ids: (1, *ids)}, "bos_doubled"),
        ({"max_new_tokens": lambda count: 5}, "early_stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_that_the_runtime_does_not_report_is_named(gate, changes, cause):
    report = gate(faulty(faults.requests_changed, **changes), settings=FEW, adapters={})
    assert (report.verdict, causes(report)) == ("wrong", [cause])


def test_a_fault_in_long_prompts_alone_fails_that_check(gate):
    def forgetful(ids):
        return ids[-70:]

    report = gate(faulty(faults.requests_changed, prompt_ids=forgetful), adapters={})
    checks = report.runtimes["python"].checks
    assert [name for name, check in checks.items() if check.status == "wrong"] == ["long prompt"]
    (sample,) = checks["long prompt"].samples
    assert sample.regrets[sample.first_bad] > sample.limits[sample.first_bad]
    assert sample.reference_answer != "".join(sample.pieces)


def test_an_untrained_adapter_is_not_a_pass(tiny_model, tmp_path):
    adapters = {"blank": write_adapter(tmp_path / "blank", tiny_model, gain=0)}
    bundle = uncompiled(tmp_path / "bundle", tiny_model, adapters, tp_size=1)
    report = Gate(bundle, tiny_model, tmp_path, adapters=adapters)(eager(), settings=FEW)
    assert report.runtimes["python"].checks["adapter blank"].status == "not_shown"
    assert (report.verdict, causes(report)) == ("could_not_run", ["adapter_not_shown"])
    assert markdown(report).startswith("## engine: NOT SHOWN")


def test_a_merge_that_did_not_happen_is_named(gate, tiny_adapters):
    report = gate(eager(), settings=FEW, adapters={}, merged=[tiny_adapters["tone"]])
    assert "merged adapter is not in the weights" in report.runtimes["python"].diagnosis


def test_lost_rope_scaling_is_named_and_laid_to_the_conversion(tmp_path):
    model = FIXTURES / "models/llama-tied-llama3rope"
    bundle = uncompiled(tmp_path / "bundle", model, tp_size=1)
    with faults.edited_config(bundle.engine_dir) as config:
        config["pretrained_config"]["rotary_scaling"] = None
    checkpoint = shutil.copytree(bundle.engine_dir, tmp_path / "checkpoint")
    gate = Gate(bundle, model, tmp_path, checkpoint=lambda: checkpoint)
    (found,) = gate(eager(), settings={"long_prompt_tokens": 240}).runtimes["python"].findings
    assert (found.cause, found.stage) == ("rope_lost", "conversion")


def test_a_right_checkpoint_lays_the_fault_to_the_runtime(gate, one_adapter, loaded_bundle):
    runtime = faulty(faults.adapter_scaled, 2)
    report = gate(runtime, checkpoint=lambda: loaded_bundle.engine_dir, **one_adapter)
    (found,) = report.runtimes["python"].findings
    assert found.stage == "runtime"
    assert "converted files are right" in found.stage_evidence


def test_an_overflow_is_wrong(tiny_model, tmp_path):
    bundle = uncompiled(tmp_path / "bundle", tiny_model, tp_size=1)
    with faults.edited_weights(bundle.engine_dir) as tensors:
        tensors["transformer.layers.0.mlp.proj.weight"].fill_(6e4)
    report = Gate(bundle, tiny_model, tmp_path)(eager(), settings=FEW)
    assert (report.verdict, causes(report)) == ("wrong", ["non_finite"])


@pytest.mark.parametrize(
    ("failure", "log", "cause"),
    [
        ("crashed with SIGABRT", "[ERROR] Assertion failed: d == a + length", "library_mismatch"),
        ("exited with status 1", "torch.OutOfMemoryError: CUDA out of memory.", "out_of_memory"),
        ("timed out after 5 s", "", "timeout"),
        ("crashed with SIGSEGV", "[WARNING] libx.so: undefined symbol: y", "runtime_failed"),
    ],
)
def test_a_dead_runtime_is_explained_from_its_log(gate, failure, log, cause):
    report = gate(Dead("cpp", failure, log))
    assert (report.verdict, causes(report, "cpp")) == ("could_not_run", [cause])
    assert report.runtimes["cpp"].log == log


def test_a_fault_within_the_limits_is_caught_by_the_way_near_ties_fall(tiny_model, tmp_path):
    adapters = {"faint": write_adapter(tmp_path / "faint", tiny_model, seed=1, gain=0.012)}
    bundle = uncompiled(tmp_path / "bundle", tiny_model, adapters, "bfloat16", tp_size=1)
    runtime = faulty(faults.adapter_scaled, 0, module="k_proj")
    gate = Gate(bundle, tiny_model, tmp_path, adapters=adapters)
    report = gate(runtime, settings={"max_new_tokens": 48, "tolerance": 2})
    measured = report.runtimes["python"].groups[1].measurement
    assert measured.max_regret < measured.token_limit
    assert measured.mean_regret < measured.mean_limit
    assert (report.verdict, causes(report)) == ("wrong", ["adapter_module_lost"])


def test_a_lost_attention_window_is_named(tmp_path):
    model = FIXTURES / "models/mistral"
    unbounded = shutil.copytree(model, tmp_path / "model")
    with faults.edited_config(unbounded) as config:
        config["sliding_window"] = None
    gate = Gate(describe_engine(tmp_path, model), model, tmp_path)
    report = gate(Native(unbounded, "float16"), settings={"long_prompt_tokens": 200})
    assert causes(report, "native") == ["window_lost"]


def test_every_end_id_must_end_an_answer(gate, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text(f'{{"eos_token_id": {[2, *range(200, 230)]}}}')
    healthy = gate(eager(), model_dir=model, adapters={}).runtimes["python"].checks["end ids"]
    assert healthy.status == "passed"
    assert healthy.detail.startswith("stopped at ids 2")

    only_the_first = faulty(faults.requests_changed, end_ids=lambda ids: ids[:1])
    assert causes(gate(only_the_first, model_dir=model, adapters={})) == ["wrong_eos"]


def test_a_chat_sent_in_no_template_is_named_though_the_runtime_hides_it(gate):
    tokenizer = gate.job.tokens.tokenizer
    writer = PromptWriter(gate.job.tokens, 260, 200)
    bare = {writer.chat(text).ids: tokenizer.encode(text) for text in (*CHAT, NON_ASCII[1])}
    runtime = faulty(faults.requests_changed, prompt_ids=lambda ids: bare.get(ids, ids))
    assert causes(gate(runtime, adapters={})) == ["other_chat_template"]
