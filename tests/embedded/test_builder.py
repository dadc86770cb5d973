import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from enginesmith.engine.info import LoraCapacity, read_engine
from enginesmith.engine.runtime import Bundle, Request
from enginesmith.errors import InputError, StageError
from enginesmith.model.config import read_model
from enginesmith.runtimes import load_runtime
from enginesmith.settings import load_settings
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.embedded import builder
from enginesmith.toolchains.interface import BuildJob, EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.engines import convert
from tests.support.models import write_model

pytestmark = pytest.mark.integration

TOOLCHAIN = load_toolchain(ToolchainSettings())
BATCHES = [[Request(id="one", prompt_ids=(5, 6), max_new_tokens=3)]]


@pytest.fixture
def job(tmp_path, tiny_bundle, monkeypatch):
    """Another depth and other limits at tiny_bundle's widths, with a compiler that always fails."""
    shutil.copytree(load_settings().tools_dir / "blocks", tmp_path / "tools" / "blocks")
    monkeypatch.setenv("ENGINESMITH_TOOLS", str(tmp_path / "tools"))
    monkeypatch.setenv("CXX", "false")
    model = write_model(tmp_path / "model", num_hidden_layers=4, vocab_size=99)
    request = EngineRequest(
        model=read_model(model),
        dtype="float16",
        tp_size=2,
        pp_size=2,
        flags={"max_batch_size": 2},
        lora=LoraCapacity(modules=("mlp_gate",), max_rank=4),
        draft_tokens=3,
    )
    convert(tmp_path / "a checkpoint", model, request)
    folders = [tmp_path / name for name in ("a checkpoint", "an engine", "scratch", "timing")]
    return BuildJob(request, TOOLCHAIN.plan(request), *folders)


@pytest.fixture
def _only_the_mlp(monkeypatch):
    """Saves starting a second compiler, where one shows as much."""
    signatures = builder._signatures
    monkeypatch.setattr(builder, "_signatures", lambda *given: signatures(*given)[1:])


def edited_copy(bundle, root, **changes):
    shutil.copytree(bundle.engine_dir, root / "engine")
    config = dict(bundle.engine.config)
    config["built_for"] = config["built_for"] | changes.pop("built_for", {})
    (root / "engine" / "config.json").write_text(json.dumps(config | changes))
    return Bundle(root)


def test_blocks_are_reused_and_the_engine_stands_alone(job, tmp_path):
    TOOLCHAIN.build(job)
    engine = read_engine(job.out)
    assert (engine.toolchain, engine.version) == ("torch", TOOLCHAIN.target.version)
    assert (engine.limits, engine.lora) == (job.plan.limits, job.request.lora)
    assert (engine.world_size, engine.max_draft_len) == (4, 3)
    assert (job.out / "rank3.safetensors").samefile(job.checkpoint_dir / "rank3.safetensors")
    shutil.rmtree(job.checkpoint_dir)
    shutil.rmtree(tmp_path / "tools")
    job.out.rename(tmp_path / "engine")
    recording = load_runtime("cpp", TOOLCHAIN.target).run(Bundle(tmp_path), BATCHES, tmp_path, 600)
    assert len(recording.answers[0].output_ids) == 3


@pytest.mark.usefixtures("_only_the_mlp")
def test_a_fresh_build_compiles_again(job):
    with pytest.raises(StageError, match=r"(?s)compiler exited with status 1.*compiler"):
        TOOLCHAIN.build(replace(job, fresh=True))
    assert not job.out.exists()


@pytest.mark.usefixtures("_only_the_mlp")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="levels are named for x86-64 only")
@pytest.mark.parametrize(
    ("level", "vectors"), [("x86-64", set()), ("x86-64-v3", {"-mavx2", "-mfma", "-mf16c"})]
)
def test_the_compiler_is_held_to_the_targets_instructions(
    job, tmp_path, monkeypatch, level, vectors
):
    # Only a block's two files count: torch also compiles probes of all that this CPU has.
    record = f'echo "$*" >> "{tmp_path}/calls"'
    spy = tmp_path / "my g++"
    spy.write_text(
        f'#!/bin/sh\ncase "$*" in *.wrapper.cpp*) {record}; exit 0;;\n'
        f"*.kernel.cpp*) {record}; exit 1;; *.cpp*) exit 1;; esac\n"
        'exec g++ "$@"\n'
    )
    spy.chmod(0o755)
    monkeypatch.setenv("CXX", str(spy))
    with pytest.raises(StageError):
        load_toolchain(ToolchainSettings(gpu=f"cpu-{level}")).build(replace(job, fresh=True))
    words = (tmp_path / "calls").read_text().split()
    assert any(word.endswith(".kernel.cpp") for word in words)
    assert {word for word in words if word.startswith("-m")} == {f"-march={level}", *vectors}


def test_a_damaged_cached_block_is_compiled_again(job, tmp_path):
    for package in (tmp_path / "tools" / "blocks").glob("mlp-*.pt2"):
        os.truncate(package, 1000)
    with pytest.raises(StageError, match="compiler exited"):
        TOOLCHAIN.build(job)


def test_a_checkpoint_without_all_its_ranks_is_refused(job):
    (job.checkpoint_dir / "rank2.safetensors").unlink()
    with pytest.raises(InputError, match=r"lacks rank2\.safetensors"):
        TOOLCHAIN.build(job)


def test_the_planned_command_builds_the_same_engine(job, tmp_path):
    by_hand = tmp_path / "by hand"
    words = {"python": sys.executable, "CHECKPOINT_DIR": job.checkpoint_dir, "ENGINE_DIR": by_hand}
    command = [words.get(word, word) for word in job.plan.command]
    subprocess.run(command, check=True)
    TOOLCHAIN.build(job)
    assert {path.name: path.read_bytes() for path in by_hand.iterdir()} == {
        path.name: path.read_bytes() for path in job.out.iterdir()
    }
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 2
    assert "already exists" in again.stderr


@pytest.mark.parametrize(
    ("built_for", "reason"),
    [({"torch": "2.0.1"}, "built with torch 2.0.1, but"), ({"device": "A10G"}, "built for A10G")],
)
def test_code_for_another_library_or_device_is_not_loaded(tiny_bundle, tmp_path, built_for, reason):
    bundle = edited_copy(tiny_bundle, tmp_path, built_for=built_for)
    assert (
        reason in load_runtime("cpp", TOOLCHAIN.target).run(bundle, BATCHES, tmp_path, 600).failure
    )
    assert load_runtime("python", TOOLCHAIN.target).run(bundle, BATCHES, tmp_path, 600).answers


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"format_version": 2}, "has format 2"), ({"toolchain": "tensorrt_llm"}, "TensorRT-LLM")],
)
def test_another_kind_of_engine_is_refused(tiny_bundle, tmp_path, changes, reason):
    bundle = edited_copy(tiny_bundle, tmp_path, **changes)
    assert (
        reason in load_runtime("cpp", TOOLCHAIN.target).run(bundle, BATCHES, tmp_path, 600).failure
    )


def test_only_cpp_runs_the_compiled_blocks(tiny_bundle, tmp_path):
    bundle = edited_copy(tiny_bundle, tmp_path)
    os.truncate(bundle.engine_dir / "mlp.pt2", 1000)
    for runtime in (load_runtime(name, TOOLCHAIN.target) for name in ("python", "cpp")):
        failure = runtime.run(bundle, BATCHES, tmp_path, 600).failure
        assert ("mlp.pt2" in (failure or "")) == runtime.executes_engine, failure
