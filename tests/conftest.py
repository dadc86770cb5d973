import os
from pathlib import Path

import pytest

from enginesmith.startup import collect_garbage_rarely
from tests.support.environment import SAFE_ENVIRONMENT

collect_garbage_rarely()

ROOT = Path(__file__).parent.parent

pytest_plugins = [
    f"tests.support.{name}" for name in ("models", "s3", "engines", "serving", "pipeline", "tiers")
]

for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_PROFILE"))]:
    del os.environ[name]
os.environ.pop("ENGINESMITH_STORE", None)
os.environ.update(SAFE_ENVIRONMENT, OMP_NUM_THREADS="1")  # test workers already fill the cores
# Compiled blocks and Triton are slow to set up, so every test shares them.
os.environ["ENGINESMITH_TOOLS"] = str(ROOT / ".cache" / "tools")
os.environ["PATH"] = f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(autouse=True, scope="session")
def _session_home(tmp_path_factory):
    os.environ["ENGINESMITH_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has its own work area and default store."""
    path = tmp_path / "work area"
    monkeypatch.setenv("ENGINESMITH_HOME", str(path))
    return path
