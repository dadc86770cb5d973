import json
import shlex

import pytest

from enginesmith.errors import InputError
from enginesmith.fleet.placement import job_variables, pool_for
from enginesmith.fleet.recipes import find_builds, revalidation_command
from enginesmith.store import open_store
from tests.support.pipeline import planned, write_recipe


def test_steps_go_to_the_pool_of_their_hardware(llama_70b, monkeypatch):
    assert [pool_for(llama_70b, step) for step in ("prepare", "build", "validate")] == [
        "cpu",
        "a100",
        "a100",
    ]
    monkeypatch.setenv("ENGINESMITH_POOLS", json.dumps({"A100-80GB": "large", "a100": "small"}))
    assert pool_for(llama_70b, "build") == "large"


def test_steps_ask_for_what_a_70b_model_needs(llama_70b):
    prepare, build, validate = (
        job_variables(llama_70b, s) for s in ("prepare", "build", "validate")
    )
    weights_gib = 70.5e9 * 2 / 2**30
    assert (prepare["gpus"], build["gpus"], validate["gpus"]) == (0, 1, 4)
    assert (build["toolchain_version"], build["gpu"]) == ("1.2.1", "A100-80GB")
    assert 2 * weights_gib < prepare["disk_gib"] < 3 * weights_gib
    assert 2 * weights_gib < build["disk_gib"] < 3 * weights_gib
    assert 3 * weights_gib < validate["disk_gib"] < 4 * weights_gib
    assert prepare["memory_gib"] < 16 < weights_gib / 4 < build["memory_gib"]
    assert build["timeout_seconds"] > 2 * 3600


def test_a_cpu_target_asks_for_no_gpu(tiny_model, tmp_path):
    with planned(write_recipe(tmp_path, tiny_model)) as job:
        assert pool_for(job.plan, "build") == "cpu"
        assert job_variables(job.plan, "validate")["gpus"] == 0


def test_a_recipe_is_found_by_name_path_or_content(tiny_model, tmp_path):
    path = write_recipe(tmp_path, tiny_model, name="chat").rename(tmp_path / "file.yaml")

    def find(given):
        return find_builds(given, str(tmp_path), open_store(), {}, None)[0][0]

    expected = find(str(path))
    whole = expected.model_dump(mode="json")
    for given in ("chat", "file", "file.yaml", path.read_text(), whole, json.dumps(whole)):
        assert find(given) == expected
    with pytest.raises(InputError, match="Did you mean 'chat'"):
        find("chats")


def test_run_parameters_change_adapters_and_the_version(tiny_model, tmp_path):
    toolchain = {"name": "tensorrt_llm", "version": "0.16.0", "gpu": "A30"}
    adapters = {"kept": "org/kept", "replaced": "org/old"}
    write_recipe(tmp_path, tiny_model, toolchain=toolchain, adapters=adapters)
    changes = {"replaced": "org/new", "added": {"source": "org/added", "revision": "v2"}}
    recipe, shipped = find_builds("tiny", str(tmp_path), open_store(), changes, "1.2.1")[0]
    assert recipe.toolchain.model_dump(exclude_none=True) == toolchain | {"version": "1.2.1"}
    assert {
        name: (a.source, a.revision) for name, a in (recipe.adapters | shipped.add).items()
    } == {
        "kept": ("org/kept", None),
        "replaced": ("org/new", None),
        "added": ("org/added", "v2"),
    }


def test_relative_paths_start_where_the_worker_did(tiny_model, tmp_path, monkeypatch):
    for name in ("configs", "run"):
        (tmp_path / name).mkdir()
    write_recipe(tmp_path / "configs", tiny_model)
    monkeypatch.chdir(tmp_path / "run")
    monkeypatch.setenv("PWD", str(tmp_path))
    assert find_builds("tiny", None, open_store(), {}, None)[0][0].name == "tiny"
    assert (
        find_builds("configs/tiny.yaml", "/elsewhere", open_store(), {}, None)[0][0].name == "tiny"
    )


def test_the_reproducing_command_keeps_the_runs_parameters():
    command = revalidation_command("chat", toolchain_version="1.2", channel="next", store=None)
    assert shlex.split(command)[5:-1:2] == [
        "recipe=chat",
        'toolchain_version="1.2"',
        'channel="next"',
        "revalidate=true",
    ]
