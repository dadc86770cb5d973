"""The wheel, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from infra.lowest import pinned_to_floor, requirements
from tests.support.kubernetes import POOLS, Node, pools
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


@pytest.fixture
def kubernetes_pools(prefect_server):
    with pools():
        yield


@pytest.fixture
def image(wheel, tiny_bundle, tmp_path):
    """The environment of an image that has the wheel, and the blocks that `tiny_bundle` compiled.

    The extra's packages come from this environment: installing torch again takes minutes.
    """
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    blocks = tmp_path / "tools" / "blocks"
    blocks.mkdir(parents=True)
    for block in Path(os.environ["ENGINESMITH_TOOLS"], "blocks").glob("*.pt2"):
        shutil.copy(block, blocks)
    for folder in (blocks, blocks.parent):
        folder.chmod(0o777)
    environment = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        "PYTHONPATH": str(tmp_path / "site"),
        "ENGINESMITH_TOOLS": str(blocks.parent),
        "OMP_NUM_THREADS": "1",
    }
    where = "import enginesmith; print(enginesmith.__file__)"
    found = run(sys.executable, "-c", where, env=environment, cwd=tmp_path)
    assert found.stdout.startswith(str(tmp_path))
    return environment


@pytest.mark.usefixtures("kubernetes_pools")
def test_the_wheel_builds_in_kubernetes_jobs_and_its_plain_install_fetches_the_release(
    wheel, image, tiny_model, tmp_path, minio, minio_location, prefect_environment, monkeypatch
):
    from prefect.deployments import run_deployment

    monkeypatch.setenv("ENGINESMITH_STORE", minio_location)
    recipe = write_recipe(tmp_path, tiny_model)
    # There is no GPU here, so the a100 pool takes the CPU target.
    secret = minio | {"ENGINESMITH_STORE": minio_location, "ENGINESMITH_POOLS": '{"cpu": "a100"}'}
    installed = {"env": image | secret | prefect_environment, "cwd": tmp_path}
    run("enginesmith", "deploy", **installed)

    node = Node(tmp_path / "pods", image, secret, [recipe])
    started = run_deployment("build-engine/default", parameters={"recipe": "tiny"}, timeout=0)
    state = node.run_until_done(started.id)
    assert state.is_completed(), state.message
    assert {pool for pool, _ in node.pods.values()} == set(POOLS)
    written = list(node.folder.glob("*/var/lib/enginesmith/*"))
    assert written
    assert 0 not in {path.stat().st_uid for path in written}

    installed["env"] |= {"ENGINESMITH_HOME": os.environ["ENGINESMITH_HOME"]}
    built = json.loads(run("enginesmith", "build", recipe, "--json", **installed).stdout)
    assert built["stages"]["validate"] == "cached"

    plain = tmp_path / "plain"
    run(sys.executable, "-m", "venv", "--without-pip", plain)
    pip = [sys.executable, "-m", "pip", "--python", plain / "bin" / "python"]
    # At the lowest versions that it allows: all other tests have the newest.
    run(*pip, "install", "--no-compile", wheel, *map(pinned_to_floor, requirements()))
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
    assert "--allow-stale" in enginesmith("fetch", "--help").stdout
    assert "Missing argument" in enginesmith("fetch", expect=2).stderr
    assert "`pipeline` extra" in enginesmith("build", recipe, expect=2).stderr
