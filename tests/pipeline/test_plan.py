import json
import os
import shutil

import pytest

from enginesmith.errors import InputError
from enginesmith.pipeline.runner import Runner
from tests.support.cli import enginesmith, enginesmith_json
from tests.support.models import FIXTURES
from tests.support.pipeline import planned, write_recipe

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def test_a_first_plan_runs_everything_and_stores_nothing(tiny_model, tmp_path, home):
    plan = enginesmith_json("plan", write_recipe(tmp_path, tiny_model))
    assert plan["stages"] == dict.fromkeys(
        ["download", "convert", "build", "validate", "publish"], "run"
    ) | {"lora": "skipped"}
    assert {"checkpoint", "engine", "release"} <= plan["keys"].keys()
    assert "--max_batch_size" in plan["build_command"]
    assert "float16" in plan["warnings"][0]
    assert not (home / "store").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tp_size": 3}, "1, 2, 4"),
        ({"build": {"max_batchsize": 4}}, "max_batch_size"),
        ({"validate": {"runtimes": ["python"]}}, "executes the built engine"),
        ({"validate": {"runtimes": ["ccp"]}}, "Did you mean 'cpp'"),
        ({"validate": {"prompts": ["word " * 600]}}, "prompt 1 has"),
        ({"validate": {"timeout_seconds": 10**7}}, "timeout_seconds"),
        ({"adapters": {"a": str(FIXTURES / "adapters" / "qv-only")}}, "qv-only"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny_model, tmp_path, home, changes, message):
    result = enginesmith("build", write_recipe(tmp_path, tiny_model, **changes), expect=2)
    assert message in result.stderr
    assert not list(home.glob("store/*"))


@pytest.mark.parametrize("damage", [lambda _: LFS_POINTER, lambda data: data[:-100]])
def test_a_damaged_weight_file_is_named_by_its_own_path(tiny_model, tmp_path, damage):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert str(file) in enginesmith("plan", write_recipe(tmp_path, file.parent), expect=2).stderr


def test_a_channel_cannot_look_like_a_release(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model)
    result = enginesmith("build", recipe, "--channel", "0123456789ab", "--json", expect=2)
    assert "0123456789ab" in json.loads(result.stdout)["error"]


def test_light_commands_import_neither_torch_nor_prefect(tiny_model, tiny_adapters, tmp_path):
    recipe = write_recipe(
        tmp_path,
        tiny_model,
        adapters={"a": str(tiny_adapters["tone"])},
        draft=str(tiny_model),
        benchmark={},
    )
    for status, *arguments in (
        (0, "--help"),
        (0, "list"),
        (0, "plan", recipe),
        (2, "fetch", "absent", tmp_path / "dest"),
    ):
        trace = enginesmith(*arguments, expect=status, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "prefect", "transformers"}, arguments


def test_a_tokenizer_that_does_not_load_is_refused_by_plan(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "tokenizer.json").write_text("{}")
    assert "does not load" in enginesmith("plan", write_recipe(tmp_path, model), expect=2).stderr


def test_a_machine_without_triton_refuses_before_building(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("enginesmith.serving.installation._PYTHON", "3.99")
    recipe = write_recipe(tmp_path, tiny_model, validate={"runtimes": ["triton"]})
    with planned(recipe) as job, pytest.raises(InputError, match="triton runtime cannot run"):
        Runner(job).start()


@pytest.mark.integration
def test_prompts_are_shown_on_a_terminal_that_lacks_their_letters(tiny_model, tmp_path):
    recipe = write_recipe(tmp_path, tiny_model, validate={"prompts": ["Grüße"]})
    assert r"Gr\xfc\xdfe" in enginesmith("plan", recipe, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_init_replaces_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    enginesmith("init", "org/model", "-o", tmp_path / "pipe", expect=2)
    assert (tmp_path / "pipe").is_fifo()
