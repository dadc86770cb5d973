"""Real commands that are killed, race each other, or run out of disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest

from tests.support.cli import enginesmith, enginesmith_json
from tests.support.pipeline import write_recipe

pytestmark = pytest.mark.system

# The command, with `fault` run just after the named function has done its work.
FAULTY_COMMAND = """
import errno, os, pkgutil, signal, sys
from enginesmith.cli.app import main

place, name, fault = sys.argv[1:4]
del sys.argv[1:4]
owner = pkgutil.resolve_name(place)
original = getattr(owner, name)

def faulty(*arguments, **options):
    original(*arguments, **options)
    if fault == "full disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.kill(os.getpid(), signal.SIGKILL)

setattr(owner, name, faulty)
main()
"""
EMBEDDED = "enginesmith.toolchains.embedded"
CONVERT = "enginesmith.pipeline.stages.convert"
# The function that a stage is killed after, and the stages that have finished by then.
KILL_POINTS = {
    "download": ("enginesmith.pipeline.stages.download", "StageOutput", []),
    "lora": ("enginesmith.pipeline.stages.lora", "convert_adapter", []),
    "convert": (CONVERT, "convert_checkpoint", []),
    "build": (f"{EMBEDDED}.toolchain:EmbeddedToolchain", "build", ["download", "convert", "lora"]),
    "validate": (f"{EMBEDDED}.session:EngineSession", "generate", ["build"]),
    "publish": ("enginesmith.store.parts:Parts", "share", ["validate"]),
}


def faulty_build(recipe, stage, fault, env):
    command = [
        sys.executable,
        "-c",
        FAULTY_COMMAND,
        *KILL_POINTS[stage][:2],
        fault,
        "build",
        recipe,
    ]
    return subprocess.run(
        [*command, "--json"], env=os.environ | env, capture_output=True, text=True
    )


def survivors(home):
    deadline = time.monotonic() + 60
    while True:
        found = [
            process.info["cmdline"]
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("ENGINESMITH_HOME") == str(home)
        ]
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.2)


def test_a_run_killed_at_any_stage_shows_nothing_and_resumes_there(
    tiny_model, tiny_adapters, tmp_path, home, prefect_environment
):
    recipe = write_recipe(tmp_path, tiny_model, adapters={"a": str(tiny_adapters["tone"])})
    for stage, (_, _, finished) in KILL_POINTS.items():
        if not finished:  # these run side by side, so an earlier run may have finished this one
            shutil.rmtree(home / "store", ignore_errors=True)
        env = prefect_environment if stage == "validate" else {}
        killed = faulty_build(recipe, stage, "kill", env)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        assert survivors(home) == []
        assert "no release" in enginesmith("fetch", "tiny", tmp_path / "dest", expect=2).stderr
        stages = enginesmith_json("plan", recipe)["stages"]
        assert stages[stage] == "run"
        assert [stages[earlier] for earlier in finished] == ["cached"] * len(finished)

    stages = enginesmith_json("build", recipe, env=prefect_environment)["stages"]
    assert stages == dict.fromkeys(KILL_POINTS, "cached") | {"publish": "ran"}
    assert not list(home.glob("work/scratch/*"))


def test_a_full_disk_is_explained_and_caches_nothing_partial(
    tiny_model, tmp_path, prefect_environment
):
    recipe = write_recipe(tmp_path, tiny_model)
    result = faulty_build(recipe, "build", "full disk", prefect_environment)
    assert result.returncode == 1
    assert "No space left on device. Free some space" in result.stderr
    assert "Traceback" not in result.stderr
    assert list(json.loads(result.stdout)["stages"].values()) == [
        *("ran", "ran", "failed", "skipped", "skipped", "skipped")
    ]
    stages = enginesmith_json("plan", recipe)["stages"]
    assert (stages["convert"], stages["build"]) == ("cached", "run")


def test_four_runs_on_separate_machines_build_once(
    tiny_model, tmp_path, minio_location, prefect_environment
):
    recipe = write_recipe(tmp_path, tiny_model)
    runs = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "enginesmith",
                "build",
                recipe,
                "--json",
                "--store",
                minio_location,
            ],
            env=os.environ | prefect_environment | {"ENGINESMITH_HOME": str(tmp_path / str(n))},
            stdout=subprocess.PIPE,
        )
        for n in range(4)
    ]
    results = [json.loads(run.communicate()[0]) for run in runs]
    assert [result["error"] for result in results] == [None] * 4
    assert len({result["release"] for result in results}) == 1
    for stage in ("download", "convert", "build", "validate", "publish"):
        assert Counter(result["stages"][stage] for result in results) == {"ran": 1, "cached": 3}
