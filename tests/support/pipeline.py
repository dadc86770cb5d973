"""Runs the real flow in this process, so that tests share one Prefect server and one import."""

import os
import shutil
from contextlib import contextmanager

import pytest
import yaml

from enginesmith.pipeline.context import Options
from enginesmith.pipeline.runner import Runner
from enginesmith.pipeline.start import plan_run
from enginesmith.recipe import load_recipe
from enginesmith.store import StageOutput, open_store
from tests.support.prefect_server import temporary_server

QUICK_GATE = {"runtimes": ["cpp"], "suite": "none", "prompts": ["Hello there", "Is the sky blue?"]}


@pytest.fixture(scope="session")
def _prefect_settings(tmp_path_factory):
    before = dict(os.environ)
    with temporary_server(tmp_path_factory.mktemp("prefect-server")) as wait_until_ready:
        from prefect.settings import Settings

        settings = Settings()
        wait_until_ready()
        # Commands that other tests start must not find this server.
        os.environ.clear()
        os.environ.update(before)
        yield settings


@pytest.fixture
def prefect_server(_prefect_settings):
    from prefect.context import SettingsContext, get_settings_context

    with SettingsContext(profile=get_settings_context().profile, settings=_prefect_settings):
        yield


@pytest.fixture(scope="session")
def prefect_environment(_prefect_settings):
    """For commands that should use that server, instead of starting their own."""
    api = _prefect_settings.api
    return {
        "PREFECT_API_URL": api.url,
        "PREFECT_API_AUTH_STRING": api.auth_string.get_secret_value(),
    }


def write_recipe(folder, model, name="tiny", **keys):
    """Float16 at TP 2, the shape whose compiled blocks the tests share."""
    recipe = {"name": name, "model": str(model), "dtype": "float16", "tp_size": 2}
    recipe |= {"validate": QUICK_GATE} | keys
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(recipe, allow_unicode=True), encoding="utf-8")
    return path


@contextmanager
def planned(recipe, store=None, **options):
    opened = open_store(store)
    with opened.pins():
        yield plan_run(load_recipe(recipe), opened, Options(**options))


def attempt_build(recipe, store=None, flow="build_planned", **options):
    """The finished runner, whether or not the run failed."""
    from enginesmith.flows import build

    with planned(recipe, store, **options) as context:
        runner = Runner(context)
        runner.complete(getattr(build, flow))
    return runner


def run_build(recipe, store=None, **options):
    """The finished runner of a run that must succeed: its error is raised."""
    runner = attempt_build(recipe, store, **options)
    if runner.failure:
        raise runner.failure.error()
    return runner


def replace_engine(run, tmp_path):
    """Put other bytes under the key of a run's engine, as a rebuild by TensorRT would."""
    store, engine = run.context.store, run.results["build"].records["engine"]
    folder = shutil.copytree(store.materialize(engine), tmp_path / "rebuilt")
    (folder / "timing.txt").write_text("another build")
    return store.put("engine", engine.key, folder, StageOutput(meta=engine.meta), replace=True)
