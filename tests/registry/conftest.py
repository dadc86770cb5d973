import pytest

from enginesmith.registry import Registry
from enginesmith.store import open_store


@pytest.fixture
def registry(store_location):
    """On each kind of store in turn."""
    return Registry(open_store(store_location))


@pytest.fixture
def store(folder_location):
    return open_store(folder_location)


@pytest.fixture
def local(store):
    """For rules that do not depend on the kind of store."""
    return Registry(store)
