"""What follows from the stages' declarations, without running any."""

import json
import shutil

import pytest

from enginesmith.machine import free_memory_bytes
from enginesmith.pipeline.chain import keys_of, stages_of
from enginesmith.pipeline.reports import summary_markdown
from enginesmith.pipeline.stages.runtime import RunRuntime
from enginesmith.pipeline.summary import Failure, RunSummary, StageResult
from tests.support.pipeline import planned, write_recipe

A100 = {"name": "tensorrt_llm", "version": "1.2.1", "gpu": "A100-80GB"}


@pytest.fixture
def full_plan(tiny_model, tiny_adapters, tmp_path):
    keys = {"adapters": {name: str(path) for name, path in tiny_adapters.items()}, "benchmark": {}}
    recipe = write_recipe(tmp_path, tiny_model, validate={"runtimes": ["cpp", "triton"]}, **keys)
    with planned(recipe) as context:
        return context.plan


def test_the_flow_calls_the_stages_that_plan_knows_with_what_each_needs(full_plan):
    from enginesmith.flows.build import run_stages

    graph = {}

    def run(stage, *needs):
        graph[stage.label] = set(needs)
        return stage.label

    run.each = lambda stages, *needs: [run(stage, *needs) for stage in stages]
    run.publish = lambda *needs: graph.update(publish=set(needs))
    run_stages(full_plan, run)
    assert list(graph) == [*(stage.label for stage in stages_of(full_plan)), "publish"]
    files = {"build", "lora support", "lora tone"}
    assert graph == {
        **dict.fromkeys(["lora support", "lora tone", "download"], set()),  # noqa: RUF024
        "convert": {"download"},
        "build": {"convert"},
        "run cpp": files,
        "run triton": files,
        "judge": {"run cpp", "run triton"},
        "benchmark": {"judge"},
        "publish": {"benchmark"},
    }


@pytest.mark.parametrize(
    ("keys", "options", "count", "overlaps"),
    [
        ({}, {}, 2, True),
        ({"toolchain": A100}, {}, 2, False),
        ({}, {"use_pools": True}, 2, False),
        ({"validate": {"timeout_seconds": 60}}, {}, 2, False),
        ({}, {}, 10**6, False),
    ],
    ids=["on a CPU", "on a GPU", "on a pool", "with a short timeout", "short of memory"],
)
def test_runtimes_overlap_only_where_none_can_starve_another(
    tiny_model, tmp_path, monkeypatch, keys, options, count, overlaps
):
    monkeypatch.setattr(f"{RunRuntime.__module__}.free_memory_bytes", lambda: 16 << 30)
    with planned(write_recipe(tmp_path, tiny_model, **keys), **options) as context:
        assert RunRuntime(context.plan, "cpp").can_overlap(context, count) == overlaps


def test_a_containers_limit_caps_the_free_memory(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory_bytes(tmp_path) > 1 << 20
    (tmp_path / "memory.max").write_text(f"{1 << 20}\n")
    assert free_memory_bytes(tmp_path) == 1 << 20


def test_every_stage_has_a_timeout(full_plan):
    for stage in stages_of(full_plan):
        assert 1800 <= stage.resources.timeout_seconds <= 3 * 3600, stage.label


@pytest.mark.parametrize("calibration", [["a sample"], None], ids=["own prompts", "the default"])
def test_calibration_is_keyed_on_the_vocabulary_and_not_on_the_chat_template(
    tiny_model, tmp_path, calibration
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    quantization = {"method": "int8_weight_only", "kv_cache": "int8", "calibration": calibration}
    recipe = write_recipe(tmp_path, model, toolchain=A100, quantization=quantization)

    def checkpoint_key():
        with planned(recipe) as context:
            return keys_of(context.plan)["checkpoint"]

    def edit(name, change):
        document = json.loads((model / name).read_text())
        change(document)
        (model / name).write_text(json.dumps(document))

    before = checkpoint_key()
    (model / "chat_template.jinja").write_text("{{ messages }}")
    (model / "generation_config.json").write_text('{"temperature": 0.5}')
    edit("tokenizer_config.json", lambda config: config.update(chat_template="{{ messages }}"))
    assert checkpoint_key() == before
    edit("tokenizer.json", lambda tokenizer: tokenizer.update(normalizer={"type": "Lowercase"}))
    assert checkpoint_key() != before


def test_another_gpu_converts_again_only_where_tensorrt_llm_converts(tiny_model, tmp_path):
    def checkpoint_keys(**keys):
        for gpu in ("A100-80GB", "L40S"):
            recipe = write_recipe(tmp_path, tiny_model, toolchain=A100 | {"gpu": gpu}, **keys)
            with planned(recipe) as context:
                yield keys_of(context.plan)["checkpoint"]

    assert len(set(checkpoint_keys())) == 1
    assert len(set(checkpoint_keys(quantization="int8_weight_only"))) == 2


def test_the_summary_leads_with_the_cause_and_keeps_text_as_text():
    failure = Failure(kind="GateError", message="It said ``` and <b>\x1b[2J")
    reasons = ("prompts none -> a | `b`\n# c",)
    result = StageResult(
        name="validate", label="judge", state="failed", reasons=reasons, failure=failure
    )
    summary = RunSummary(
        id="1", name="tiny", started_at="2026-01-01T00:00Z", results=[result], failure=failure
    )
    page = summary_markdown(summary)
    assert page.startswith("## Failed in `judge`\n\n````text\nIt said ``` and <b>\\x1b[2J\n````")
    assert "| `judge` | **failed** | `prompts none -> a    b  # c` |  |  |" in page
