"""`enginesmith serve`."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest

from enginesmith.serving.paths import render_repository
from enginesmith.serving.repository import write_template
from enginesmith.serving.scratch import scratch_folder
from enginesmith.serving.settings import ServingSettings
from tests.support.cli import enginesmith
from tests.support.serving import described_bundle, open_url


@pytest.fixture(scope="module")
def release(tiny_bundle, tmp_path_factory, triton_wheel):
    """Without streaming, and moved since its paths were filled in."""
    first = shutil.copytree(tiny_bundle.root, tmp_path_factory.mktemp("serve") / "first")
    write_template(tiny_bundle, ServingSettings(streaming=False), first / "triton-template")
    render_repository(first / "triton-template", first / "triton", first)
    return first.rename(first.with_name("moved é"))


@contextmanager
def serving(release, *options):
    """Yields the command's process, its URL, all that it started, and its temporary folder."""
    command = [sys.executable, "-m", "enginesmith", "serve", release, "--http-port", "0"]
    command += options
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert b"answering" in process.stdout.readline(), process.stderr.read()
            url = process.stdout.readline().split()[1].decode()
            family = psutil.Process(process.pid).children(recursive=True)
            (server,) = (child for child in family if child.name() == "tritonserver")
            yield process, url, family, Path(server.cwd())
        finally:
            process.kill()


def survivors(family):
    _, alive = psutil.wait_procs(family, timeout=0)
    return [process.cmdline() for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def shared_memory(scratch):
    return list(Path("/dev/shm").glob(f"{scratch.name}*"))


@pytest.mark.integration
def test_it_answers_on_loopback_and_a_signal_leaves_nothing_behind(release):
    files = sorted(release.rglob("*"))
    with serving(release, "--openai-port", "0", "--api-key", "k") as (
        process,
        url,
        family,
        scratch,
    ):
        fields = {"text_input": "abc", "max_tokens": 4}
        base, adapted = (
            json.load(open_url(f"{url}/v2/models/ensemble/generate", fields | more))["text_output"]
            for more in ({}, {"adapter": "tone"})
        )
        assert base != adapted
        inputs = [
            {"name": name, "shape": [1, 1], "datatype": datatype, "data": [fields[name]]}
            for name, datatype in [("text_input", "BYTES"), ("max_tokens", "INT32")]
        ]
        reply = json.load(open_url(f"{url}/v2/models/ensemble/infer", {"inputs": inputs}))
        assert {out["name"]: out["data"] for out in reply["outputs"]}["text_output"] == [base]
        with pytest.raises(OSError, match="400") as refusal:
            open_url(f"{url}/v2/models/ensemble/generate", fields | {"stream": True})
        assert "streaming: true" in json.load(refusal.value)["error"]

        front = next(line.split()[1].decode() for line in process.stdout if b"OpenAI" in line)
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=front, api_key="k", http_client=direct) as client:
            options = {"max_tokens": 4, "temperature": 0, "stream": True}
            chunks = client.completions.create(model="tone", prompt="abc", **options)
            assert [chunk.choices[0].text for chunk in chunks] == [adapted]

        everyone = [psutil.Process(process.pid), *family]
        listening = [c for p in everyone for c in p.net_connections() if c.status == "LISTEN"]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}
        assert shared_memory(scratch)
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGINT)
        assert (process.wait(120), process.stderr.read()) == (0, b"")
    assert (survivors(family), shared_memory(scratch), scratch.exists()) == ([], [], False)
    assert sorted(release.rglob("*")) == files


@pytest.mark.integration
def test_it_fails_and_cleans_up_when_triton_is_killed(release):
    with serving(release) as (process, _, family, scratch):
        next(child for child in family if child.name() == "tritonserver").kill()
        assert process.wait(120) == 1
        assert re.fullmatch(rb"error: Triton was killed .*\n", process.stderr.read())
    psutil.wait_procs(family, timeout=10)
    assert (survivors(family), shared_memory(scratch), scratch.exists()) == ([], [], False)


def test_a_killed_owners_folder_is_swept_and_a_living_ones_is_not():
    code = (
        "import os; from enginesmith.serving.scratch import scratch_folder\n"
        "with scratch_folder() as folder: print(folder, end='', flush=True); os._exit(0)"
    )
    with scratch_folder() as living:
        abandoned = Path(os.fsdecode(subprocess.check_output([sys.executable, "-c", code])))
        with scratch_folder():
            assert (living.exists(), abandoned.exists()) == (True, False)


@pytest.mark.integration
def test_bad_input_is_named_before_anything_starts(tmp_path):
    assert "not a fetched release" in enginesmith("serve", tmp_path, expect=2).stderr
    bundle = described_bundle(tmp_path)
    assert "validate.runtimes" in enginesmith("serve", tmp_path, expect=2).stderr
    bundle.triton_template_dir.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = enginesmith("serve", tmp_path, "--http-port", port, expect=2).stderr
        assert f"port {port}: Address already in use" in error
        assert (
            f"port {port}:"
            in enginesmith("serve", tmp_path, "--openai-port", port, expect=2).stderr
        )
    assert "--openai-port" in enginesmith("serve", tmp_path, "--api-key", "k", expect=2).stderr
