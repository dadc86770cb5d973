"""The Hub's refusals and failures, met by the real client in this process."""

import time
from email.utils import formatdate

import pytest
from huggingface_hub import constants

from enginesmith.errors import InputError, TransientError
from enginesmith.sources import local_copy
from tests.support.hub import REPO, hub_server
from tests.support.models import FIXTURES

pytestmark = pytest.mark.integration


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_server(FIXTURES / "models/qwen2") as hub:
        # The client reads its environment once, when it is imported.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub


def assert_downloads(hub, **options):
    weights = local_copy(REPO, "model", **options) / "model.safetensors"
    assert weights.read_bytes() == hub.files["model.safetensors"]


def test_a_gated_model_downloads_once_there_is_a_token(hub, monkeypatch):
    hub.token = "a-private-hub-token"
    with pytest.raises(InputError, match=r"is gated.*set HF_TOKEN"):
        local_copy(REPO, "model")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert_downloads(hub)


def test_a_token_without_access_is_not_told_to_set_a_token(hub, monkeypatch):
    hub.token = "a-private-hub-token"
    monkeypatch.setenv("HF_TOKEN", "another-token")
    with pytest.raises(InputError, match=r"is gated.*the token in use"):
        local_copy(REPO, "model")


@pytest.mark.parametrize("pinned", [False, True])
def test_a_remembered_listing_with_masked_hashes_is_replaced(hub, home, pinned):
    local_copy(REPO, "model", weights=False)
    sha256 = hub.entry("model.safetensors")["lfs"]["oid"]
    memos = list((home / "hub").iterdir())
    for memo in memos:
        memo.write_text(memo.read_text().replace(sha256, "*" * 64))
    assert all("****" in memo.read_text() for memo in memos)
    assert_downloads(hub, revision=hub.commit if pinned else None)


def test_a_failed_xet_download_is_retried(hub):
    hub.xet_failures = 1
    assert_downloads(hub)
    assert hub.xet_failures == 0


def test_xet_storage_that_keeps_failing_is_named_with_the_way_round(hub, monkeypatch):
    monkeypatch.setattr("enginesmith.sources.hub._ATTEMPTS", 1)
    hub.xet_failures = 100
    with pytest.raises(TransientError, match="HF_HUB_DISABLE_XET=1"):
        local_copy(REPO, "model")


@pytest.mark.parametrize("header", ["seconds", "date", "window"])
def test_a_rate_limit_is_waited_out(hub, monkeypatch, header):
    hub.refused_until = time.time() + 100
    hub.refusal = {
        "seconds": {"Retry-After": 100},
        "date": {"Retry-After": formatdate(hub.refused_until + 1, usegmt=True)},
        "window": {"RateLimit": '"api";r=0;t=100'},
    }[header]

    def let_time_pass(seconds):
        hub.refused_until -= seconds

    monkeypatch.setattr(time, "sleep", let_time_pass)
    assert_downloads(hub)


def test_a_long_rate_limit_is_reported_with_its_wait(hub):
    hub.refused_until, hub.refusal = time.time() + 3600, {"Retry-After": 3600}
    with pytest.raises(TransientError, match=r"rate limit\. Run again in 3,600 s"):
        local_copy(REPO, "model")


def test_a_stalled_listing_is_asked_for_again(hub, monkeypatch):
    monkeypatch.setattr("enginesmith.sources.hub._TIMEOUT_SECONDS", 1)
    hub.stalls, started = 1, time.monotonic()
    assert_downloads(hub)
    assert time.monotonic() - started < 15


def test_a_modelopt_export_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "FP8"}}'
    with pytest.raises(InputError, match=r"already quantized \(FP8"):
        local_copy(REPO, "model")
    assert "model.safetensors" not in hub.downloads
