"""The `triton` runtime, and setting its server up."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginesmith.engine.runtime import Bundle, Request
from enginesmith.errors import StageError
from enginesmith.serving import installation
from enginesmith.serving.repository import write_template
from enginesmith.serving.runtime import TritonRuntime
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime
from tests.support.engines import build_bundle
from tests.support.models import write_model
from tests.support.serving import set_parameter

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("triton_wheel")]

PROMPT = (1, 68, 69, 70)


def request(id_, **fields):
    return Request(**{"id": id_, "prompt_ids": PROMPT, "max_new_tokens": 4} | fields)


def outcomes(recording):
    assert recording.failure is None, recording.log
    return [(a.id, a.prompt_ids, a.output_ids, a.finish_reason) for a in recording.answers]


@pytest.fixture
def editable(tiny_bundle, tmp_path):
    bundle = Bundle(shutil.copytree(tiny_bundle.root, tmp_path / "bundle"))
    write_template(bundle, ServingSettings(), bundle.triton_template_dir)
    return bundle


def test_it_records_what_the_engine_answers_without_triton(tiny_bundle, tmp_path):
    batches = [
        [request("text", text="abc", end_ids=(2, 3)), request("adapter", adapter="tone")],
        [request("one", prompt_ids=(5,), max_new_tokens=1), request("end", end_ids=range(260))],
    ]
    direct = EmbeddedRuntime("cpp", True).run(tiny_bundle, batches, tmp_path, 600)
    too_long = [request("long", max_new_tokens=999)]
    served = TritonRuntime().run(tiny_bundle, [too_long, *batches], tmp_path, 600)
    assert outcomes(served)[1:] == outcomes(direct)
    assert "max_seq_len" in served.answers[0].error
    assert not tiny_bundle.triton_template_dir.exists()


def test_it_reports_the_ids_that_the_repository_really_made(editable, tmp_path):
    set_parameter(editable.triton_template_dir, "preprocessing", "add_special_tokens", "false")
    recording = TritonRuntime().run(editable, [[request("a", text="abc")]], tmp_path, 600)
    assert recording.answers[0].prompt_ids == PROMPT[1:]


def test_an_unfilled_value_stops_the_server_and_is_named(editable, tmp_path):
    set_parameter(editable.triton_template_dir, "preprocessing", "add_special_tokens", "${add}")
    recording = TritonRuntime().run(editable, [[request("a")]], tmp_path, 600)
    assert "add_special_tokens" in recording.failure
    assert "failed to load 'preprocessing'" in recording.log


def test_a_slow_start_is_recorded(editable, tmp_path):
    assert "within 0.2 s" in TritonRuntime().run(editable, [[request("a")]], tmp_path, 0.2).failure


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    model = write_model(tmp_path / "model", tokenizer=False)
    bundle = build_bundle(tmp_path / "bundle", model)
    batch = [request("ids"), request("text", text="abc")]
    ids, text = TritonRuntime().run(bundle, [batch], tmp_path, 600).answers
    assert (ids.prompt_ids, len(ids.output_ids)) == (PROMPT, 4)
    assert "no tokenizer" in text.error


def test_callers_share_one_installation_and_a_failed_one_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINESMITH_TOOLS", str(tmp_path / "tools"))
    with monkeypatch.context() as offline:
        for name, value in [("NO_INDEX", "1"), ("FIND_LINKS", str(tmp_path))]:
            offline.setenv(f"PIP_{name}", value)
        with pytest.raises(StageError, match=r"nvidia-pytriton.*package index"):
            installation.install_triton()
    assert [path.suffix for path in (tmp_path / "tools").iterdir()] == [".lock"]

    filled = []
    monkeypatch.setattr(installation, "_install", filled.append)
    with ThreadPoolExecutor(4) as threads:
        folders = set(threads.map(lambda _: installation.install_triton(), range(4)))
    assert len(folders) == len(filled) == 1
