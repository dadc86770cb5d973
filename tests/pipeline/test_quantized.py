"""A quantized release, from its recipe to `validate` on the fetched copy."""

import json

import pytest
from typer.testing import CliRunner

import enginesmith
from enginesmith.cli.validate import app
from enginesmith.errors import GateError
from tests.support.pipeline import QUICK_GATE, run_build, write_recipe

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect_server")]


def test_a_weight_only_release_is_built_limited_and_judged_again(tiny_model, tmp_path):
    def recipe(limit):
        gate = QUICK_GATE | {"max_kl_divergence": limit}
        return write_recipe(tmp_path, tiny_model, quantization="int8_weight_only", validate=gate)

    with pytest.raises(GateError, match="W8A16 loses too much"):
        run_build(recipe(1e-7))
    runner = run_build(recipe(0.05))
    assert not {"convert", "build", "run cpp"} & set(runner.finished)

    fetched = enginesmith.fetch("tiny", tmp_path / "release")
    assert 1e-7 < fetched.manifest.validation["quantization"]["loss"]["kl_divergence"] < 0.05
    options = ["--model", str(tiny_model), "--runtime", "cpp", "--suite", "none", "--prompt", "Hi"]
    outcome = CliRunner().invoke(app, [str(fetched.path), *options, "--json"])
    report = json.loads(outcome.stdout)
    assert report["passed"]
    assert report["quantization"]["loss"]  # a torch engine holds its own checkpoint
