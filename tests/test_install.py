"""The wheel, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.pipeline import write_recipe

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.system


def run(*command, expect=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == expect, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which must follow the links to flows/ and tasks/."""
    source = tmp_path_factory.mktemp("source")
    for folder in ("enginesmith", "flows", "tasks"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=ignored)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    run(sys.executable, "-m", "build", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_file_under_one_import_name(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {
        str(Path(folder, name).relative_to(ROOT))
        for folder, _, names in os.walk(ROOT / "enginesmith", followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


def test_the_wheel_builds_a_recipe_and_its_plain_install_fetches_it(
    wheel, tiny_model, tmp_path, prefect_environment
):
    recipe = write_recipe(tmp_path, tiny_model)
    # The extra's packages come from this environment: installing torch again takes minutes.
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    full = {
        "env": os.environ | prefect_environment | {"PYTHONPATH": str(tmp_path / "site")},
        "cwd": tmp_path,
    }
    where = run(sys.executable, "-c", "import enginesmith; print(enginesmith.__file__)", **full)
    assert where.stdout.startswith(str(tmp_path))
    built = json.loads(
        run(sys.executable, "-m", "enginesmith", "build", recipe, "--json", **full).stdout
    )

    plain = tmp_path / "plain"
    run(sys.executable, "-m", "venv", "--without-pip", plain)
    pip = [sys.executable, "-m", "pip", "--python", plain / "bin" / "python"]
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)
    assert not list(plain.glob("lib/*/site-packages/torch")) + list(
        plain.glob("lib/*/site-packages/prefect")
    )

    def enginesmith(*arguments, expect=0):
        return run(plain / "bin" / "enginesmith", *arguments, expect=expect, cwd=tmp_path)

    assert (
        json.loads(enginesmith("fetch", "tiny", "dest", "--json").stdout)["release"]
        == built["release"]
    )
    assert (tmp_path / "dest" / "engine" / "rank1.safetensors").is_file()
    for arguments in (["list"], ["show", "tiny"], ["promote", "tiny@latest", "production"]):
        assert built["release"][:12] in enginesmith(*arguments).stdout
    assert "`pipeline` extra" in enginesmith("build", recipe, expect=2).stderr
