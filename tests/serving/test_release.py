"""From a recipe to answers on another machine."""

import shutil

import pytest

import enginesmith
from enginesmith.gate.settings import GateSettings
from enginesmith.pipeline.standalone import Originals, validate_folder
from enginesmith.serving.server import serve
from tests.support.pipeline import QUICK_GATE, run_build, write_recipe
from tests.support.serving import parameters, read_configs, set_parameter


@pytest.mark.system
@pytest.mark.usefixtures("prefect_server", "triton_wheel")
def test_a_fetched_release_answers_with_the_work_area_deleted(
    tmp_path, home, tiny_model, tiny_adapters
):
    model = shutil.copytree(tiny_model, tmp_path / "sources" / "model")
    adapter = shutil.copytree(tiny_adapters["support"], tmp_path / "sources" / "support")
    keys = {"adapters": {"support": str(adapter)}, "draft": {"model": str(model), "tp_size": 2}}
    run_build(write_recipe(tmp_path, model, validate=QUICK_GATE, **keys))

    dest = tmp_path / "elsewhere é"
    enginesmith.fetch("tiny", dest)
    shutil.rmtree(home)
    shutil.rmtree(tmp_path / "sources")
    engine_model = read_configs(dest / "triton")["tensorrt_llm"]
    assert parameters(engine_model)["gpt_model_path"] == str(dest / "engine")

    request = {"text_input": "abc", "max_tokens": 8, "end_id": -1}
    with serve(dest) as server:
        base = server.generate(**request)["text_output"]
        assert server.generate(adapter="support", **request)["text_output"] != base
        speculated = server.generate("tensorrt_llm_bls", **request)
    assert (speculated["text_output"], speculated["acceptance_rate"]) == (base, 1)

    set_parameter(dest / "triton", "preprocessing", "add_special_tokens", "false")
    settings = GateSettings(**QUICK_GATE | {"runtimes": ["triton"]})
    report = validate_folder(
        dest, Originals(model=str(tiny_model), adapters={}), settings, tmp_path
    )
    assert report.runtimes["triton"].findings[0].cause == "bos_missing"
