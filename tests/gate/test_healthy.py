"""No false alarm, on any shape of engine."""

import json

import pytest
from safetensors.torch import load, save_file

from tests.gate.support import Gate, Native, describe_engine, eager, uncompiled
from tests.support.models import FIXTURES, write_adapter, write_model

pytestmark = pytest.mark.integration

MODELS = sorted((FIXTURES / "models").iterdir())


def statuses(report, runtime="python"):
    return {name: check.status for name, check in report.runtimes[runtime].checks.items()}


def test_the_standard_suite_covers_every_check(gate):
    report = gate(eager(), settings={"prompts": ["is sky blue?", [1, 17, 42]]})
    assert statuses(report) == {"end ids": "skipped"} | dict.fromkeys(
        [
            *("plain", "chat", "non-ASCII", "your prompts", "long generation", "batch vs single"),
            *("long prompt", "adapter support", "adapter tone", "mixed batch"),
        ],
        "passed",
    )
    assert (report.passed, report.runtimes["python"].diagnosis) == (True, None)
    assert "a prompt of 96 tokens" in report.runtimes["python"].checks["long prompt"].detail


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.name)
def test_real_half_precision_passes_on_seeded_ids(model, dtype, tmp_path):
    bundle = describe_engine(tmp_path, model, dtype)
    report = Gate(bundle, model, tmp_path)(Native(model, dtype))
    assert report.passed, report.reason()
    assert statuses(report, "native")["token ids"] == "passed"


def test_the_floor_follows_the_dtype(tiny_model, tmp_path):
    floors = {}
    for dtype in ("float32", "float16", "bfloat16"):
        bundle = describe_engine(tmp_path / dtype, tiny_model, dtype)
        report = Gate(bundle, tiny_model, tmp_path)(Native(tiny_model, dtype))
        assert report.passed, report.reason()
        floors[dtype] = report.runtimes["native"].groups[0].measurement.noise_floor
    assert floors["float32"] == pytest.approx(floors["float16"], rel=0.3)
    assert floors["bfloat16"] == pytest.approx(8 * floors["float16"], rel=0.4)


def test_a_quantized_engine_gets_the_looser_rule_and_no_other_does(tiny_model, tmp_path):
    def to_int8(model):
        for name, weight in model.named_parameters():
            if "proj" in name:
                step = weight.abs().amax(1, keepdim=True) / 127
                weight.copy_((weight / step).round() * step)

    runtime, reports = Native(tiny_model, "float32", to_int8), {}
    for algorithm in (None, "W8A16", "W4A16_AWQ", "FP8"):
        bundle = describe_engine(tmp_path / str(algorithm), tiny_model, quantization=algorithm)
        gate = Gate(bundle, tiny_model, tmp_path)
        reports[algorithm] = gate(runtime, settings={"max_new_tokens": 32})
    assert [report.passed for report in reports.values()] == [False, True, True, True]
    assert "W8A16" in reports["W8A16"].rule

    other = Native(write_model(tmp_path / "other", seed=9), "float32")
    assert gate(other).verdict == "wrong"


def test_a_merged_adapter_beside_another_in_bfloat16_with_tight_limits(tmp_path):
    model, adapters = FIXTURES / "models/llama-gqa", {"rs.1": FIXTURES / "adapters/rslora"}
    merged = [FIXTURES / "adapters/rank-alpha-pattern"]
    limits = {"max_batch_size": 1, "max_input_len": 8, "max_seq_len": 24, "max_num_tokens": 8}
    bundle = uncompiled(
        tmp_path / "b", model, adapters, "bfloat16", limits, merge=merged, tp_size=1
    )
    report = Gate(bundle, model, tmp_path, adapters=adapters, merged=merged)(eager())
    assert report.passed, report.reason()
    found = statuses(report)
    assert (found["merged adapters"], found["adapter rs.1"]) == ("passed", "passed")
    assert (found["mixed batch"], found["batch vs single"]) == ("skipped", "skipped")


def test_a_strong_bfloat16_adapter_and_a_merge_pass_in_float16(tiny_model, tiny_adapters, tmp_path):
    """Scaling B rounds it to bfloat16 again, which is coarser than anything the engine does."""
    strong = write_adapter(tmp_path / "strong", tiny_model, gain=1)
    weights = strong / "adapter_model.safetensors"
    save_file({name: w.bfloat16() for name, w in load(weights.read_bytes()).items()}, weights)
    config = json.loads((strong / "adapter_config.json").read_text())
    (strong / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 19}))
    adapters, merged = {"strong": strong}, [tiny_adapters["tone"]]
    bundle = uncompiled(tmp_path / "b", tiny_model, adapters, merge=merged, tp_size=1)
    gate = Gate(bundle, tiny_model, tmp_path, adapters=adapters, merged=merged)
    report = gate(eager(), settings={"max_new_tokens": 48})
    assert report.passed, report.reason()
    for group in report.runtimes["python"].groups:
        assert group.measurement.mean_regret < group.measurement.mean_limit / 2
