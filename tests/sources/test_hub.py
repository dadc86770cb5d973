import json

import pytest

from tests.support.cli import enginesmith, enginesmith_json
from tests.support.hub import REPO, hub_server
from tests.support.pipeline import write_recipe


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with hub_server(tiny_model) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub


def keys(tmp_path, model=REPO, **options):
    return enginesmith_json("plan", write_recipe(tmp_path, model), **options)["keys"]


def test_plan_downloads_no_weights_and_keys_on_content_alone(hub, tmp_path, tiny_model):
    from_hub = keys(tmp_path)
    assert "model.safetensors" not in hub.downloads
    assert from_hub == keys(tmp_path, tiny_model)
    hub.files["README.md"] = b"a new commit"
    assert keys(tmp_path) == from_hub


def test_only_needed_files_are_downloaded_and_only_once(hub, tmp_path):
    needed = sorted(hub.files)
    hub.files |= {"pytorch_model.bin": b"the same weights", "modeling.py": b"raise SystemExit"}
    enginesmith("convert", REPO, tmp_path / "first")
    hub.files["README.md"] = b"a new commit"
    enginesmith("convert", REPO, tmp_path / "second")
    assert sorted(hub.downloads) == needed

    offline = {"HF_HUB_OFFLINE": "1"}
    hub.failures = 1000
    enginesmith("convert", REPO, tmp_path / "third", env=offline)
    assert (tmp_path / "third" / "rank0.safetensors").exists()


def test_a_passing_fault_is_retried(hub, tmp_path):
    hub.failures = 2
    assert keys(tmp_path)["engine"]


def test_a_damaged_download_is_refused_and_not_kept(hub, tmp_path):
    hub.damaged = {"model.safetensors"}
    assert "arrived damaged" in enginesmith("convert", REPO, tmp_path / "out", expect=1).stderr
    hub.damaged = set()
    enginesmith("convert", REPO, tmp_path / "out")


def test_a_gated_model_says_what_to_do_and_takes_a_token(hub, tmp_path):
    hub.token = "a-private-hub-token"
    refused = enginesmith("plan", write_recipe(tmp_path, REPO), expect=2)
    assert "is gated. Accept its terms" in refused.stderr
    assert keys(tmp_path, env={"HF_TOKEN": hub.token})["engine"]


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({"model": "org/absent"}, {}, "was not found on the Hub"),
        ({"model": REPO, "revision": "v9"}, {}, "has no revision 'v9'"),
        ({"model": REPO}, {"HF_HUB_OFFLINE": "1"}, "Unset HF_HUB_OFFLINE"),
    ],
)
def test_a_model_out_of_reach_says_what_to_do(hub, tmp_path, changes, env, message):
    result = enginesmith("plan", write_recipe(tmp_path, **changes), "--json", expect=2, env=env)
    assert message in result.stderr
    assert message in json.loads(result.stdout)["error"]


def test_a_hub_that_stays_down_is_a_failure_with_advice(hub, tmp_path):
    hub.failures = 1000
    result = enginesmith("plan", write_recipe(tmp_path, REPO), expect=1)
    assert "Cannot reach the Hub" in result.stderr
    assert "Traceback" not in result.stderr
