import pytest

from tests.drills.sessions import kept_loaded
from tests.gate.support import Gate, uncompiled


@pytest.fixture(scope="module")
def loaded_bundle(tmp_path_factory, tiny_model, tiny_adapters):
    root = tmp_path_factory.mktemp("loaded")
    bundle = uncompiled(root / "bundle", tiny_model, tiny_adapters)
    with kept_loaded(bundle, root / "session.log"):
        yield bundle


@pytest.fixture
def gate(loaded_bundle, tiny_model, tiny_adapters, tmp_path):
    """On float16 at TP 2, with the adapters `support` and `tone`."""
    return Gate(loaded_bundle, tiny_model, tmp_path / "gate", adapters=tiny_adapters)
