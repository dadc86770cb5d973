import logging
import os
from pathlib import Path

import pytest

import enginesmith
from enginesmith.errors import InputError
from enginesmith.registry import Registry
from enginesmith.registry.signing.signatures import SignatureError
from enginesmith.store import open_store
from tests.support.pipeline import run_build, write_recipe
from tests.support.releases import read_files
from tests.support.signing import make_keys

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("prefect_server")]
KEY = "ENGINESMITH_SIGNING_KEY"


def test_a_build_signs_with_its_key_and_keeps_it(tiny_model, tmp_path, home, monkeypatch, caplog):
    from prefect.blocks.system import Secret

    from enginesmith.flows.build import build_engine

    recipe = write_recipe(tmp_path, tiny_model)
    first, second = make_keys(tmp_path, "first"), make_keys(tmp_path, "second")

    def fetch(keys):
        return enginesmith.fetch("tiny", tmp_path / "dest", public_key=keys.public)

    monkeypatch.setenv(KEY, str(first.public))
    with pytest.raises(InputError, match=f"{KEY} holds no private key"):
        run_build(recipe)

    logger = logging.getLogger("enginesmith")  # a flow stops it from reaching the root logger
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, caplog.handler])
    commit, signed_when_committed = Registry._commit, []

    def noting(registry, manifest):
        signed_when_committed.append(len(registry.backend.entries("releases/tiny/signatures/")))
        return commit(registry, manifest)

    monkeypatch.setattr(Registry, "_commit", noting)
    monkeypatch.delenv(KEY)
    Secret(value=first.private.read_text()).save("signing-key")
    try:
        release = build_engine(str(recipe))["release"]
    finally:
        Secret.delete("signing-key")
        os.environ.pop(KEY, None)
    assert signed_when_committed == [1]
    assert fetch(first).manifest.id == release

    monkeypatch.setenv(KEY, str(second.private))
    run_build(recipe, scheduled=True)
    assert f"enginesmith sign tiny@{release[:12]}" in caplog.text
    with pytest.raises(SignatureError):
        fetch(second)
    assert not run_build(recipe).finished
    assert fetch(second).manifest.id == fetch(first).manifest.id == release

    written = read_files(home) | read_files(Path(open_store().location))
    for keys in (first, second):
        secret = keys.private.read_bytes().splitlines()[2]
        assert not any(secret in data for data in [*written.values(), caplog.text.encode()])
