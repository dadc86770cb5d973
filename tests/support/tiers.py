"""Sorts tests into the tiers unit, integration and system, and starts the long files first."""

import pytest

# These load a model, or start a process or a server.
COSTLY_FIXTURES = {
    "_prefect_settings",
    "minio",
    "moto",
    "native_worker",
    "new_worker",
    "seaweedfs",
    "tiny_model",
    "triton_wheel",
}
TIERS = ["system", "integration"]
# It is the longest by far, so it must start at once.
LONGEST_FILE = "test_stack.py"


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Marks each test that uses a costly fixture as `integration`, and orders the files by tier."""
    rank_of_file = {}
    for item in items:
        if _needs_a_costly_fixture(item):
            item.add_marker("integration")
        rank = next((i for i, tier in enumerate(TIERS) if item.get_closest_marker(tier)), 2)
        rank_of_file[item.path] = min(rank, rank_of_file.get(item.path, rank))
    items.sort(key=lambda item: (item.path.name != LONGEST_FILE, rank_of_file[item.path]))


def _needs_a_costly_fixture(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    on_a_server = parameters.get("store_location", "folder") != "folder"
    return on_a_server or not COSTLY_FIXTURES.isdisjoint(item.fixturenames)
