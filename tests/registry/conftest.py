import json
import sys

import pytest

from enginesmith.cli.app import main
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


@pytest.fixture
def run(store, monkeypatch, capsys, tmp_path):
    """The command, in this process: its standard output, or its standard error when it fails."""
    monkeypatch.chdir(tmp_path)
    for process_wide in ("logging.Logger.addHandler", "signal.signal", "gc.set_threshold"):
        monkeypatch.setattr(process_wide, lambda *_: None)

    def run(*arguments, expect=0):
        monkeypatch.setattr(sys, "argv", ["enginesmith", *arguments, "--store", store.location])
        with pytest.raises(SystemExit) as exited:
            main()
        output = capsys.readouterr()
        assert exited.value.code == expect, output
        if "--json" in arguments:
            return json.loads(output.out)
        return output.err if expect else output.out

    return run
