"""After an upgrade, format 1's store and release still work, and commands print its JSON fields."""

import json
import subprocess
import sys

import pytest

from tests.compatibility import released
from tests.support.serving import open_url

pytestmark = pytest.mark.system

FIELDS = json.loads(released.FIELDS.read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("format-1")


@pytest.fixture(scope="module")
def environment(folder, prefect_environment):
    places = {"ENGINESMITH_STORE": str(folder / "store"), "ENGINESMITH_HOME": str(folder / "home")}
    return places | prefect_environment


@pytest.fixture(scope="module")
def first(folder, environment):
    """What the released code printed when it filled the store."""
    code = released.extract_released_code(folder / "code")
    return released.publish_and_fetch(folder, environment | code)


@pytest.fixture(scope="module")
def printed(folder, environment, first):
    """What today's commands print, on a machine that has only that store and that release."""
    elsewhere = {"ENGINESMITH_HOME": str(folder / "another home")}
    return released.run_every_command(folder, environment | elsewhere, first["release"])


@pytest.mark.parametrize("command", FIELDS)
def test_a_command_prints_every_released_field_with_its_type(command, printed):
    found = released.fields_of(printed[command])
    paths = {path for path, _ in found}
    lost = {
        path: kind
        for path, kind in FIELDS[command].items()
        if (path, kind) not in found
        and not (kind == "null" and path in paths)  # it may have gained a value
        and not (path.endswith("[]") and path not in paths)  # a list of words may be empty
    }
    assert not lost


def test_nothing_in_the_store_is_converted_or_built_again(printed):
    stages = printed["build"]["stages"]
    assert [stages["convert"], stages["build"], stages["lora"]] == ["cached"] * 3


def test_the_stored_engine_passes_todays_gate_and_is_published_again(printed, first):
    assert printed["build"]["stages"]["validate"] == "ran"
    assert printed["build"]["release"] != first["release"]
    assert printed["fetch over a release"]["release"] == printed["build"]["release"]
    assert printed["rollback"]["release"] == first["release"]


def test_the_release_is_fetched_verified_and_run(printed, first):
    assert printed["fetch"]["release"] == first["release"]
    assert printed["verify"]["passed"]
    assert printed["doctor of a release"]["loads"]
    assert printed["bench"]["output_tokens"] > 0


@pytest.mark.usefixtures("triton_wheel", "first")
def test_the_fetched_release_is_served_with_its_adapter(folder):
    command = [sys.executable, "-m", "enginesmith", "serve", folder / "release", "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[1] for line in server.stdout if line.startswith("HTTP"))

            def answer(**fields):
                request = {"text_input": "abc", "max_tokens": 8, "end_id": -1} | fields
                with open_url(f"{url}/v2/models/ensemble/generate", request) as response:
                    return json.load(response)["text_output"]

            assert "" != answer() != answer(adapter="support")
        finally:
            server.terminate()
