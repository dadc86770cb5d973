"""A tensorrt_llm release under real mpirun and real Triton, with a stand-in for the backend."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from enginesmith.errors import InputError
from enginesmith.serving import models
from enginesmith.serving.front.server import serve_front
from enginesmith.serving.front.triton import TritonBackend
from enginesmith.serving.installation import embedded_triton
from enginesmith.serving.repository import write_template
from enginesmith.serving.server import RequestRefused, serve
from enginesmith.serving.settings import ServingSettings
from tests.support.serving import described_bundle, open_url, stream

pytestmark = pytest.mark.integration

STANDIN = Path(__file__).with_name("standin")


@pytest.fixture
def record(tmp_path, monkeypatch, triton_wheel):
    """Puts the stand-in on PATH. It leaves what it was given in this folder."""
    folder = tmp_path / "image"
    folder.mkdir()
    (server, backends), env = embedded_triton(folder)
    backend = folder / "backends" / "tensorrtllm"
    shutil.copytree(Path(models.__file__).parent, backend / "serving_models")
    shutil.copy(STANDIN / "backend.py", backend / "model.py")
    (folder / "backends" / "python").symlink_to(Path(backends.partition("=")[2], "python"))
    real = [server, f"--backend-directory={folder / 'backends'}"]
    (folder / "real.json").write_text(json.dumps([real, env]))
    script = shlex.join([sys.executable, str(STANDIN / "tritonserver.py")])
    (folder / "tritonserver").write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    (folder / "tritonserver").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("STANDIN_RECORD", str(folder))
    return folder


def release(tmp_path, *arguments, **options):
    bundle = described_bundle(tmp_path / "a release é", *arguments, **options)
    write_template(bundle, ServingSettings(), bundle.triton_template_dir)
    return bundle.root


def ranks(record):
    return [json.loads(path.read_text()) for path in sorted(record.glob("rank*.json"))]


def requests(record):
    return [json.loads(line) for line in (record / "requests").read_text().splitlines()]


def ask(server, model="ensemble", first=10, **fields):
    fields = {"prompt_token_ids": [first], "max_tokens": 3, "return_token_ids": True} | fields
    return server.generate(model, **fields)


def ask_front(server, **fields):
    """The text of a completion of "a", through the OpenAI front."""
    with serve_front(server.release, TritonBackend(server)) as endpoint:
        body = {"model": endpoint.model, "prompt": "a", "max_tokens": 3} | fields
        return json.load(open_url(f"{endpoint.url}/completions", body))["choices"][0]["text"]


def assert_all_ended(record):
    for rank in ranks(record):
        assert (
            not psutil.pid_exists(rank["pid"]) or psutil.Process(rank["pid"]).status() == "zombie"
        )
        (prefix,) = (a.rpartition("=")[2] for a in rank["arguments"] if "shm-region-prefix" in a)
        assert not list(Path("/dev/shm").glob(f"{prefix}*"))


def test_leader_mode(tmp_path, record, monkeypatch):
    monkeypatch.setenv("ENGINESMITH_TRTLLM_PYTHONS", json.dumps({"0.16": f"{tmp_path}/python3"}))
    with serve(release(tmp_path, "0.16.0", dtype="bfloat16", tp_size=2)) as server:
        reply = ask(server, seed=1, min_tokens=1, return_log_probs=True)
        assert (reply["output_token_ids"], reply["cum_log_probs"]) == ([11, 12, 13], -0.5)
        assert {"random_seed", "min_length"} <= requests(record)[-1].keys()

        for _ in range(2):
            assert ask(server, adapter="support")["output_token_ids"] == [17, 24, 31]
        sent = [request.get("lora_weights") for request in requests(record)[-3:]]
        assert sent == [None, "uint16", None], "BF16, and only after a miss"

        for first, answer in [(259, [0, 1]), (2, [])]:  # up to the end ids 2 and 3
            reply = ask(server, first=first, max_tokens=9)
            assert (reply["output_token_ids"], reply["finish_reason"]) == (answer, "end")

        events = stream(server, text_input="a", max_tokens=3)
        assert [event["text_output"] for event in events] == ["b", "c", "d", ""]
        with pytest.raises(RequestRefused, match="limit of 128"):
            ask(server, max_tokens=128)

        assert ask_front(server, presence_penalty=0.5) == "bcd"
        assert {"random_seed", "runtime_top_p", "presence_penalty"} <= requests(record)[-1].keys()

    leader, follower = ranks(record)
    assert (leader["world_size"], leader["orchestrator"]) == ("2", None)
    assert "--http-address=127.0.0.1" in leader["arguments"]
    assert str(tmp_path) in leader["path"]
    only_follower = set(follower["arguments"]) - set(leader["arguments"])
    assert {"--model-control-mode=explicit", "--load-model=tensorrt_llm"} < only_follower
    assert any("shm-region-prefix-name" in argument for argument in only_follower)
    assert_all_ended(record)


@pytest.mark.parametrize(("tp_size", "launch"), [(2, ("1", "1")), (1, (None, None))])
def test_a_draft_needs_an_orchestrator_only_with_several_ranks(tmp_path, record, tp_size, launch):
    with serve(release(tmp_path, "1.2.1", tp_size=tp_size, draft_tp=1)) as server:
        reply = ask(server, "tensorrt_llm_bls", max_tokens=12, random_seed=1)
        assert "seed" in requests(record)[-1]
        assert ask_front(server, max_tokens=8, stop="de") == "bc"
    assert reply["output_token_ids"] == list(range(11, 23))
    assert (reply["total_accepted_draft_tokens"], reply["total_draft_tokens"]) == (9, 9)
    (rank,) = ranks(record)
    assert (rank["world_size"], rank["orchestrator"]) == launch
    assert_all_ended(record)


def test_without_nvidias_server_the_image_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    with pytest.raises(InputError, match="trtllm-python-py3"), serve(release(tmp_path)):
        pass
