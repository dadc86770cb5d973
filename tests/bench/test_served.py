"""A real release under load, from its recipe to the command."""

import json

import pytest
from typer.testing import CliRunner

from enginesmith import fetch
from enginesmith.cli.app import app
from enginesmith.cli.comparison import behaviour_text, compare_behaviour
from enginesmith.errors import GateError, InputError
from enginesmith.pipeline.preflight import check_tokenizer
from tests.support.pipeline import planned, run_build, write_recipe

pytestmark = pytest.mark.system

SMALL = {"requests": 4, "rounds": 2, "output_mean": 4, "output_stdev": 0}


def test_limits_decide_a_release_and_count_its_goodput(
    prefect_server, triton_wheel, tiny_model, tiny_adapters, tmp_path
):
    def recipe(**limits):
        (tmp_path / "asked.txt").write_text("Hello there\nIs the sky blue?\n")
        benchmark = {**SMALL, "concurrency": [2], "prompts_file": "asked.txt", "limits": limits}
        validate = {"runtimes": ["cpp"], "suite": "none", "prompts": ["Hello"]}
        adapters = {"tone": str(tiny_adapters["tone"])}
        return write_recipe(
            tmp_path, tiny_model, benchmark=benchmark, validate=validate, adapters=adapters
        )

    with pytest.raises(GateError, match="concurrency 2, the p90 time to first token is"):
        run_build(recipe(ttft_ms=0.001))
    job = run_build(recipe(ttft_ms=60_000))
    release = job.publication.release
    [level] = release.benchmark["levels"]
    assert level["goodput"] == pytest.approx(level["requests_per_second"])
    assert level["input_tokens"] < 80  # the file's prompts, not random ones
    compared = compare_behaviour(job.context.store.backend, release, release)
    assert "tokens/s, +0.0% ± " in "\n".join(behaviour_text(compared))

    fetch("tiny", tmp_path / "dest")
    options = "--requests 2 --rounds 1 --output-mean 4 --tpot-ms 1e-9 --json --concurrency 1 3"
    ran = CliRunner().invoke(app, ["bench", *options.split(), str(tmp_path / "dest")])
    result = json.loads(ran.stdout)
    assert result["limits"] == {"ttft_ms": 60_000, "tpot_ms": 1e-9}
    levels = [(each["concurrency"], each["requests"], each["goodput"]) for each in result["levels"]]
    assert levels == [(1, 2, 0), (3, 3, 0)]


def test_a_prompt_that_is_too_long_is_refused_before_the_build(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model, benchmark={"prompts": ["Hi", "word " * 9000]})
    with planned(recipe) as context, pytest.raises(InputError, match="benchmark: prompt 2 has"):
        check_tokenizer(context.plan, context.store)
