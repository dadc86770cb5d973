"""No failure of a rank hangs its owner, and no rank outlives it."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from enginesmith.engine.runtime import Request
from enginesmith.errors import StageError
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from enginesmith.toolchains.embedded.session import EngineSession, Generation
from tests.embedded.reference import NOISE, load_reference, prompt_of, regret
from tests.support.engines import build_bundle
from tests.support.models import write_model

GENERATION = Generation((5, 6, 7), 50)
pytestmark = pytest.mark.integration

OWNER = """
import sys, time
from pathlib import Path
from enginesmith.toolchains.embedded.session import EngineSession

with EngineSession(Path(sys.argv[1]), Path(sys.argv[2]), compiled=False):
    print("torch" in sys.modules, flush=True)
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, tiny_model, tiny_adapters):
    return build_bundle(tmp_path_factory.mktemp("eager"), tiny_model, tiny_adapters, compiled=False)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def rank_processes(log):
    eventually(lambda: log.read_text().count("is ready") == 2)
    found = sorted(re.findall(r"Rank (\d) is ready on \S+ as process (\d+)", log.read_text()))
    return [psutil.Process(int(pid)) for _, pid in found]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("cause", "reason"), [(signal.SIGSEGV, "crashed with SIGSEGV"), (signal.SIGKILL, "of memory")]
)
def test_a_rank_that_dies_ends_the_session(bundle, tmp_path, cause, reason):
    with EngineSession(bundle.engine_dir, tmp_path / "log", compiled=False) as session:
        ranks = rank_processes(tmp_path / "log")
        with pytest.raises(StageError, match=reason):
            session.generate([GENERATION], lambda *_: ranks[1].send_signal(cause))
        assert all(map(has_ended, ranks))
        with pytest.raises(StageError, match=reason):
            session.generate([GENERATION])


def test_a_rank_that_hangs_times_out(bundle, tmp_path, monkeypatch):
    with EngineSession(bundle.engine_dir, tmp_path / "log", compiled=False) as session:
        ranks = rank_processes(tmp_path / "log")
        monkeypatch.setattr("enginesmith.toolchains.embedded.ranks._SILENCE_SECONDS", 1)
        ranks[1].suspend()
        with pytest.raises(StageError, match="timed out after 1 s"):
            session.generate([GENERATION])
        assert all(map(has_ended, ranks))


def test_ranks_end_when_their_owner_is_killed(bundle, tmp_path):
    command = [sys.executable, "-c", OWNER, bundle.engine_dir, tmp_path / "log"]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as owner:
        try:
            assert owner.stdout.readline() == "False\n", "the owner imported torch"
            ranks = rank_processes(tmp_path / "log")
            ranks[0].suspend()
        finally:
            owner.kill()
    assert eventually(lambda: all(map(has_ended, ranks)))


def test_a_runtime_records_a_timeout(bundle, tmp_path):
    recording = EmbeddedRuntime("python", False).run(bundle, [], tmp_path, 0.05)
    assert recording.failure == "The engine timed out after 0.05 s."


def test_a_runtime_records_that_a_checkpoint_has_no_compiled_code(bundle, tmp_path):
    recording = EmbeddedRuntime("cpp", True).run(bundle, [], tmp_path, 600)
    assert "no compiled code" in recording.failure
    assert "no compiled code" in recording.log


def test_a_runtime_records_a_damaged_rank_file(tmp_path, tiny_model):
    bundle = build_bundle(tmp_path, tiny_model, compiled=False)
    os.truncate(bundle.engine_dir / "rank1.safetensors", 5000)
    recording = EmbeddedRuntime("python", False).run(bundle, [], tmp_path, 600)
    assert re.search("Cannot load .*rank1.safetensors", recording.failure)


def test_a_runtime_answers_around_adapters_that_it_cannot_load(tmp_path, tiny_model, tiny_adapters):
    bundle = build_bundle(tmp_path, tiny_model, tiny_adapters, compiled=False)
    (bundle.adapters["tone"] / "model.lora_weights.npy").write_bytes(b"")
    requests = [
        Request(id=name, prompt_ids=(5,), max_new_tokens=2, adapter=name)
        for name in ("support", "tone", "absent")
    ]
    good, damaged, absent = (
        EmbeddedRuntime("python", False).run(bundle, [requests], tmp_path, 600).answers
    )
    assert good.finish_reason == "length"
    assert "no intact packed adapter" in damaged.error
    assert "not found in cache" in absent.error


def test_activations_larger_than_the_shared_slots_are_reduced_whole(tmp_path):
    wide = {"hidden_size": 4096, "head_dim": 8, "intermediate_size": 16}
    model = write_model(tmp_path / "model", tokenizer=False, **wide)
    bundle = build_bundle(tmp_path / "bundle", model, dtype="float32", pp_size=2, compiled=False)
    prompt = prompt_of(400)
    with EngineSession(bundle.engine_dir, tmp_path / "log", compiled=False) as session:
        [done] = session.generate([Generation(prompt, 8)])
    assert regret(load_reference(model), prompt, done.output_ids) <= NOISE["float32"]
