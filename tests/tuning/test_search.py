"""`tune` proposes candidates, and sends them through the real pipeline."""

import json

import pytest

from enginesmith.errors import InputError, StageError
from enginesmith.pipeline.context import Options
from enginesmith.recipe import load_variants
from enginesmith.registry import Registry
from enginesmith.store import open_store
from enginesmith.toolchains.embedded.toolchain import EmbeddedToolchain
from enginesmith.tuning.search import tune
from tests.support.cli import enginesmith_json
from tests.support.pipeline import write_recipe

A100 = {"name": "tensorrt_llm", "version": "1.2.1", "gpu": "A100-80GB"}
LOAD = {"concurrency": [16], "input_mean": 8, "output_mean": 8}


def considered(recipe, budget=6):
    """By name, each candidate of a run whose builds all fail at once."""

    def build(requests):
        return [request.failed(StageError("no GPU"), None) for request in requests]

    tuning = tune(load_variants(recipe), open_store(), Options(), budget, build)
    assert tuning.failure.message == "No candidate could be measured. no GPU"
    return {each.name: each for each in tuning.candidates}


def test_upstreams_flags_are_proposed_within_the_budget(tiny_model, tmp_path):
    pasted = "trtllm-build --max_batch_size 2 --gemm_plugin disable"
    recipe = write_recipe(tmp_path, tiny_model, toolchain=A100, build=pasted, benchmark=LOAD)
    found = considered(recipe, budget=3)
    assert [each.outcome for each in found.values()] == ["failed"] * 3 + ["over budget"] * 3
    assert set(found["flags-batch"].changes) == {
        "build.gemm_plugin disable -> auto",
        "build.max_batch_size 2 -> 16",
        "build.multiple_profiles none -> enable",
        "build.reduce_fusion none -> enable",
        "build.use_paged_context_fmha none -> enable",
    }
    # So small a model fits more than trtllm-bench's cap of 4,096 requests, each of 1 + 8/8 tokens.
    sizes = found["flags-memory-batch"].keys["build"]
    assert (sizes["max_batch_size"], sizes["max_num_tokens"]) == (4096, 8192)


def test_what_plan_refuses_or_has_seen_costs_no_build(tiny_model, tmp_path):
    variants = {"a": {}, "b": {"tp_size": 7}, "c": {"build": {"workers": 2}}, "d": {"tp_size": 1}}
    found = considered(write_recipe(tmp_path, tiny_model, toolchain=A100, variants=variants), 2)
    assert [each.outcome for each in found.values()] == [
        "failed",
        "ruled out",
        "ruled out",
        "failed",
    ]
    assert "the same as 'a'" in found["c"].reason


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"variants": {"a": {}, "b": {"toolchain": {"gpu": "L4"}}}}, "with --variant"),
        ({"benchmark": {"rounds": 1}}, "cannot tell a lead from noise"),
    ],
)
def test_what_cannot_be_compared_is_refused(tiny_model, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        considered(write_recipe(tmp_path, tiny_model, toolchain=A100, **keys))


@pytest.mark.system
@pytest.mark.usefixtures("prefect_server", "triton_wheel")
def test_a_fast_but_wrong_candidate_loses_and_the_winners_build_is_cached(
    tiny_model, tmp_path, monkeypatch
):
    from safetensors.torch import load_file, save_file

    from enginesmith.flows.tune import tune_recipe

    build = EmbeddedToolchain.build

    def build_half(self, job):
        """The candidate with a larger batch loses one of its two layers, and so half the work."""
        build(self, job)
        config = json.loads((path := job.out / "config.json").read_text())
        if config["build_config"]["max_batch_size"] > 1:
            config["pretrained_config"]["num_hidden_layers"] //= 2
            path.write_text(json.dumps(config))
            for rank in job.out.glob("*.safetensors"):
                kept = {n: t.clone() for n, t in load_file(rank).items() if ".layers.1." not in n}
                rank.unlink()  # it is a link to the checkpoint's file
                save_file(kept, rank)

    monkeypatch.setattr(EmbeddedToolchain, "build", build_half)

    load = {"concurrency": [4], "requests": 4, "input_mean": 8, "output_mean": 8}
    recipe = write_recipe(tmp_path, tiny_model, build={"max_batch_size": 1}, benchmark=load)
    tuned = tune_recipe(str(recipe), budget=2)
    start, batch = tuned["candidates"][:2]
    assert (start["outcome"], batch["outcome"], batch["benchmark"]) == ("best", "wrong", None)
    assert not Registry(open_store()).catalog("tiny").releases

    again = enginesmith_json("tune", recipe, "--budget", 2, cwd=tmp_path)
    assert again["best"]["benchmark"] == start["benchmark"]
    assert "GPU time spent" in (tmp_path / "tuned" / "tiny.html").read_text()
    stages = enginesmith_json("build", again["best"]["recipe"])["stages"]
    assert {stage for stage, state in stages.items() if state == "ran"} == {"publish"}
