"""What log-probabilities add: faults that change no token, and the place of a fault."""

from unittest import mock

import numpy as np
import pytest

from enginesmith.engine.runtime import Request
from enginesmith.gate.diagnosis.location import Alignments
from enginesmith.gate.judge.checks import judge_group
from enginesmith.gate.judge.protocol import Vocabulary
from enginesmith.gate.judge.scored import EngineUnderTest
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Continuation, Precision
from enginesmith.gate.render import write_report
from enginesmith.gate.suite import Group
from enginesmith.model.tokens import load_tokens
from tests.drills import faults
from tests.drills.faults import Faulty
from tests.gate.support import Gate, Native, causes, describe_engine, eager, faulty, uncompiled
from tests.support.models import write_adapter, write_model

pytestmark = pytest.mark.integration

BLOCKS = ("attention", "mlp")
FEW = {"suite": "none", "prompts": ["Is the sky blue?", "Tell me", [1, 17, 42], "Zürich, 1850:"]}


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep") / "model", num_hidden_layers=4)


def weakened(*paths, factor=0.6):
    def prepare(model):
        for path in paths:
            model.get_parameter(f"model.layers.{path}.weight").mul_(factor)

    return prepare


def test_ranks_report_the_models_own_log_probabilities(gate, tiny_model):
    seen = []
    report = gate(eager(edit=lambda *pair: seen.append(pair) or {}), settings=FEW, adapters={})
    request, answer = seen[0]
    continuation = Continuation(None, request.prompt_ids, answer.output_ids)
    (score,) = ReferenceModel(tiny_model, {}).score([continuation])
    assert answer.log_probs == pytest.approx(score.log_probs, abs=0.02)
    assert 0 < report.runtimes["python"].groups[0].measurement.log_prob_error < 1.5
    assert report.notes == ()


def test_an_adapter_lost_in_one_layer_is_named_though_its_tokens_look_right(deep_model, tmp_path):
    adapters = {"faint": write_adapter(tmp_path / "faint", deep_model, gain=2e-3)}
    bundle = uncompiled(tmp_path / "bundle", deep_model, adapters, tp_size=1)
    runtime = faulty(faults.adapter_scaled, 0, layer=2)
    report = Gate(bundle, deep_model, tmp_path, adapters=adapters)(runtime, settings=FEW)
    (found,) = report.runtimes["python"].findings
    assert (report.verdict, found.cause, found.layer) == ("wrong", "adapter_layer_lost", 2)
    measured = report.runtimes["python"].groups[1].measurement
    assert measured.max_regret < measured.noise_floor
    assert np.argmax(found.scores_by_layer["adapter"]) == 2


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("2.mlp.down_proj", (2, "mlp")),
        ("1.self_attn.o_proj", (1, "attention")),
        ("3.self_attn.k_proj", (3, "attention")),
    ],
)
def test_a_fault_in_one_block_is_located_and_plotted(deep_model, tmp_path, path, place):
    runtime = Native(deep_model, "float32", weakened(path), log_probs=True)
    report = Gate(describe_engine(tmp_path, deep_model), deep_model, tmp_path)(runtime)
    (found,) = report.runtimes["native"].findings
    assert (report.verdict, found.cause, found.layer, found.block) == (
        "wrong",
        "wrong_block",
        *place,
    )
    write_report(report, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"<title>layer {place[0]}, {place[1]}: " in page


def test_another_model_is_given_no_place(deep_model, tmp_path):
    other = write_model(tmp_path / "other", seed=3, num_hidden_layers=4)
    gate = Gate(describe_engine(tmp_path, deep_model), deep_model, tmp_path)
    (found,) = gate(Native(other, "float32", log_probs=True)).runtimes["native"].findings
    assert (found.cause, found.layer, found.block) == ("unexplained", None, None)


def test_an_fp8_cache_is_told_apart(deep_model, tmp_path):
    import torch
    from transformers import DynamicCache

    update = DynamicCache.update

    def in_8_bits(cache, keys, values, *rest, **options):
        rounded = (each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values))
        return update(cache, *rounded, *rest, **options)

    runtime = Native(deep_model, "float16", log_probs=True)
    gate = Gate(describe_engine(tmp_path, deep_model), deep_model, tmp_path)
    report = gate(Faulty(runtime, lambda: mock.patch.object(DynamicCache, "update", in_8_bits)))
    assert causes(report, "native") == ["kv_cache_quantized"]


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (lambda own: (), {}),
        (lambda own: own[1:], {}),
        (lambda own: (None,) * len(own), {}),
        (lambda own: (0.0,) * len(own), {}),
        (lambda own: tuple(each - 0.3 for each in own), {"log_probs": False}),
    ],
    ids=["none", "too few", "all missing", "after greedy sampling", "switched off"],
)
def test_without_usable_ones_tokens_alone_are_judged_and_the_report_says_so(gate, values, settings):
    runtime = eager(edit=lambda _, answer: {"log_probs": values(answer.log_probs)})
    report = gate(runtime, settings=FEW | settings, adapters={})
    assert report.passed
    assert "Judged by tokens alone" in report.notes[0]


def test_wrong_ones_in_one_answer_fail_that_check_alone(gate):
    def shifted(request, answer):
        shift = 0.3 * request.id.startswith("long prompt")
        return {"log_probs": tuple(each - shift for each in answer.log_probs)}

    report = gate(eager(edit=shifted), adapters={})
    assert "Checks failed: long prompt\n  Checks passed: plain, chat" in report.reason()
    (sample,) = report.runtimes["python"].checks["long prompt"].samples
    assert "log-probabilities are off" in sample.problem


def test_the_same_answers_from_two_runtimes_cost_no_second_sweep(gate, monkeypatch):
    from enginesmith.gate.reference.layers import LayeredModel

    begun, begin = [], LayeredModel._begin
    monkeypatch.setattr(LayeredModel, "_begin", lambda *both: begun.append(1) or begin(*both))
    gate(eager(), settings=FEW)
    alone = len(begun)
    gate(eager(), eager("cpp"), settings=FEW)
    assert len(begun) == 2 * alone


def test_runtimes_whose_log_probabilities_differ_share_the_way_forward(gate, monkeypatch):
    from enginesmith.gate.reference.layers import LayeredModel

    asked, find = [], LayeredModel.sensitivities
    monkeypatch.setattr(LayeredModel, "sensitivities", lambda *all: asked.append(1) or find(*all))
    nudged = eager("cpp", lambda _, a: {"log_probs": tuple(x - 1e-4 for x in a.log_probs)})
    assert gate(eager(), nudged, settings=FEW).passed
    assert len(asked) == len(gate.job.adapters)


@pytest.mark.parametrize("fault", ["swapped", "doubled", "lost"])
def test_a_large_fault_is_located_where_the_slopes_point_elsewhere(
    deep_model, tmp_path, monkeypatch, fault
):
    def damage(model):
        mlp = model.model.layers[3].mlp
        if fault == "swapped":
            mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj
        else:
            mlp.down_proj.weight.mul_(2 if fault == "doubled" else 0)

    misled = {(layer, block): 9.0 * (layer == 0) for layer in range(4) for block in BLOCKS}
    monkeypatch.setattr(Alignments, "of_blocks", lambda _: misled)
    runtime = Native(deep_model, "float32", damage, log_probs=True)
    report = Gate(describe_engine(tmp_path, deep_model), deep_model, tmp_path)(runtime)
    (found,) = report.runtimes["native"].findings
    assert (found.cause, found.layer, found.block) == ("wrong_block", 3, "mlp")


def test_a_fault_that_tips_an_answer_into_its_end_is_not_taken_for_an_early_stop(
    deep_model, tmp_path
):
    runtime = Native(deep_model, "float32", weakened("2.mlp.down_proj", factor=0.9), log_probs=True)
    reference = ReferenceModel(deep_model, {})
    requests, ends = [], 0
    for number in range(20):  # each ends at its first wrong token, or before it
        request = Request(id=f"own/{number}", prompt_ids=(1, 20 + number), max_new_tokens=24)
        (answer,) = runtime.run(None, [[request]]).answers
        (score,) = reference.score([Continuation(None, request.prompt_ids, answer.output_ids)])
        wrong = [answer.output_ids[at] for at in np.flatnonzero(score.regrets)]
        requests.append(request.model_copy(update={"end_ids": tuple(wrong[:1])}))
        ends += bool(wrong)
    assert ends
    group = Group("base", tuple((request,) for request in requests))
    engine = EngineUnderTest(Vocabulary(load_tokens(deep_model), 260), Precision("float16"))
    found = judge_group(group, runtime.run(None, group.batches), reference, engine).finding
    assert (found.cause, found.layer, found.block) == ("wrong_block", 2, "mlp")


def test_a_pass_on_a_handful_of_tokens_says_how_little_it_proves(gate):
    report = gate(eager(), settings=FEW | {"max_new_tokens": 1}, adapters={})
    assert report.passed
    assert "Very few tokens were judged (4 in python)" in report.notes[0]
