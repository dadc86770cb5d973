import subprocess
import sys

import pytest

from tests.support.models import FIXTURES


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [("adapter_model.safetensors", 0, "already trained"), ("notes.txt", 2, "not an empty folder")],
)
def test_a_folder_in_use_is_left_alone(tmp_path, name, status, message):
    (tmp_path / name).write_text("mine")
    command = [sys.executable, "-m", "demo.train_adapter", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=FIXTURES.parent.parent)
    assert result.returncode == status
    assert message in result.stdout + result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
