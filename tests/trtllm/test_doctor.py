import json
import subprocess
import sys

import pytest

from enginesmith import fetch
from enginesmith.machine import Target, installed_version, local_cpu_levels
from enginesmith.store import open_store
from tests.support.cli import enginesmith, enginesmith_json
from tests.support.releases import publish
from tests.trtllm.standin import install_worker
from tests.trtllm.support import NEW, OLD, build_bundle, toolchain

pytestmark = pytest.mark.integration

HEAVY = ("numpy", "torch", "prefect", "transformers", "safetensors", "jinja2", "psutil")


def statuses(*arguments, **options):
    findings = enginesmith_json("doctor", *arguments, **options)["findings"]
    return {finding["subject"]: (finding["status"], finding["detail"]) for finding in findings}


@pytest.fixture
def release(new_worker, tiny_model, tmp_path):
    new_worker()
    config = build_bundle(tmp_path / "built", tiny_model, tp_size=2).engine_dir / "config.json"
    parts = {"engine": {"config.json": config.read_bytes()}}
    publish(open_store(), parts=parts, environment=toolchain().measure())
    return fetch("llama", tmp_path / "my release").path


def test_a_laptop_is_told_what_it_lacks(tmp_path):
    (tmp_path / "file").touch()
    variables = {"ENGINESMITH_TRTLLM_PYTHONS": "{}", "CXX": "no-such-compiler"}
    found = statuses("--store", tmp_path / "file", env=variables)
    assert found["torch"][0] == "ok"
    for subject, words in {
        "tensorrt_llm": "ENGINESMITH_TRTLLM_PYTHONS",
        "torch: compiler": "no-such-compiler",
        "store": "is a file",
    }.items():
        assert found[subject][0] == "missing"
        assert words in found[subject][1]


def test_each_version_on_a_worker_is_examined(tmp_path):
    drifted = {"tokens_per_block": {"default": 16}}
    workers = {
        OLD: install_worker(tmp_path / "old", OLD, gpu_count=0),
        NEW: install_worker(tmp_path / "new", NEW, flag_changes=drifted),
        "1.3.0": install_worker(tmp_path / "newest", "1.3.0"),
    }
    pythons = json.dumps({version: str(worker.python) for version, worker in workers.items()})
    found = statuses(env={"ENGINESMITH_TRTLLM_PYTHONS": pythons})
    for subject, status, words in [
        ("tensorrt_llm 0.16.0", "missing", "sees none"),
        ("tensorrt_llm 1.2.1", "ok", "TensorRT 10.14.1.48, CUDA 13.1; 2 x A100-80GB"),
        ("tensorrt_llm 1.2.1: flags", "note", "table: tokens_per_block defaults to 16, not 32."),
        ("tensorrt_llm 1.2.1: executor", "missing", "CPLUS_INCLUDE_PATH"),
        ("tensorrt_llm 1.3.0", "ok", "only `backend: pytorch`"),
        ("tensorrt_llm: mpirun", "ok", "mpirun"),
    ]:
        assert found[subject][0] == status
        assert words in found[subject][1]


def test_another_driver_is_only_noted(release, new_worker):
    new_worker(driver="590.1")
    found = statuses(release)
    assert found.pop("driver") == ("note", "the release has 580.95.05, and this machine has 590.1")
    assert {status for status, _ in found.values()} == {"ok"}


@pytest.mark.parametrize(
    ("options", "subject", "words"),
    [
        ({"gpu": "A10"}, "device", "has A100-80GB, and this machine has A10"),
        ({"gpu_count": 1}, "GPUs for its ranks", "has 2, and this machine has 1"),
        ({"tensorrt": "10.14.1.49"}, "TensorRT", "10.14.1.48, and this machine has 10.14.1.49"),
        ({"version": "1.2.0"}, "tensorrt_llm 1.2.1", "only 1.2.0"),
        ({}, "libtensorrt_llm.so", "the release has"),
    ],
)
def test_what_would_stop_a_release_is_named(options, subject, words, release, new_worker):
    worker = new_worker(**options)
    if not options:
        (worker.site / "tensorrt_llm" / "libs" / subject).write_text("built from source")
    result = enginesmith("doctor", release, expect=1)
    assert subject in result.stderr
    assert words in next(line for line in result.stdout.splitlines() if subject in line)


def test_a_torch_release_is_compared_with_this_torch(tmp_path):
    cpu, version = local_cpu_levels()[0], installed_version("torch")
    for name, built_with, status in [("same", version, 0), ("older", "2.0.0", 1)]:
        publish(
            open_store(), name=name, target=Target(toolchain="torch", version=built_with, gpu=cpu)
        )
        fetch(name, tmp_path / name, toolchain_version=built_with)
        assert statuses(tmp_path / name, expect=status)["torch"][1].endswith(version)
    assert "not a fetched release" in enginesmith("doctor", tmp_path, expect=2).stderr


def test_it_needs_only_the_plain_install(release):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({HEAVY}));"
        "from enginesmith.cli.app import main; main()"
    )
    for arguments in ([], [release]):
        command = [sys.executable, "-c", script, "doctor", *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "10.14.1.48" in result.stdout
