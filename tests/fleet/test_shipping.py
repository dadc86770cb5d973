"""An adapter that a person ships stays on the channel until a person removes it."""

import shutil

import pytest

from enginesmith.errors import InputError
from enginesmith.pipeline.context import Options
from enginesmith.pipeline.runner import Runner
from enginesmith.pipeline.shipping import AdapterChanges, recipe_of
from enginesmith.pipeline.start import plan_run
from enginesmith.recipe import load_recipe
from enginesmith.recipe.schema import Adapter
from enginesmith.registry import Registry
from enginesmith.registry.garbage import Retention
from enginesmith.registry.gc import collect
from enginesmith.store import open_store
from tests.support.cli import enginesmith, enginesmith_json
from tests.support.models import write_adapter, write_model
from tests.support.pipeline import replace_engine, run_build, write_recipe

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect_server")]


def latest():
    registry = Registry(open_store())
    (pointer,) = registry.catalog("tiny").pointers("latest")
    return registry.manifest("tiny", pointer.release)


def start_ship(release, **adapters):
    store, added = (
        open_store(),
        {name: Adapter(source=str(path)) for name, path in adapters.items()},
    )
    changes = AdapterChanges(added, release=release)
    return Runner(plan_run(recipe_of(release, store), store, Options(), changes))


def finish(runner):
    from enginesmith.flows.build import build_planned

    return runner.complete(build_planned)


def test_a_shipped_adapter_is_carried_onto_a_rebuilt_engine_until_it_is_removed(
    tiny_model, tiny_adapters, tmp_path, prefect_environment
):
    from enginesmith.flows.build import build_engine
    from enginesmith.flows.nightly import rebuild_all

    (recipes := tmp_path / "recipes").mkdir()
    own = {"adapters": {"tone": str(tiny_adapters["tone"])}}
    first = run_build(write_recipe(recipes, tiny_model, **own)).summary.release
    sales = write_adapter(tmp_path / "sales", tiny_model, seed=7)
    shipped = build_engine("tiny@latest", {"sales": str(sales)})
    assert (shipped["stages"]["build"], latest().shipped) == ("cached", {"sales": str(sales)})

    shutil.rmtree(sales)
    collect(Registry(open_store()), Retention(0, 0), 0)
    assert rebuild_all(str(recipes))[0]["outcome"] == "unchanged"
    recipe = write_recipe(recipes, tiny_model, build={"max_batch_size": 2}, **own)
    (row,) = rebuild_all(str(recipes))
    assert row["detail"].endswith(f"latest moved from {shipped['release'][:12]}")
    assert (latest().limits["max_batch_size"], [*latest().adapters]) == (2, ["sales", "tone"])
    assert "--remove sales" in " ".join(enginesmith_json("plan", recipe)["warnings"])

    refusal = enginesmith("ship", "tiny", "--remove", "tone", expect=2).stderr
    assert "Take it out of the recipe" in refusal
    removed = enginesmith_json("ship", "tiny", "--remove", "sales", env=prefect_environment)
    assert (latest().id, [*latest().adapters]) == (removed["release"], ["tone"])
    assert rebuild_all(str(recipes))[0]["outcome"] == "unchanged"
    assert removed["release"] != first


def test_nothing_is_shipped_onto_a_release_whose_model_was_overwritten(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    release = run_build(write_recipe(tmp_path, model)).publication.release
    shutil.copytree(write_model(tmp_path / "other", seed=5), model, dirs_exist_ok=True)
    with pytest.raises(InputError, match="has changed since"):
        start_ship(release)


def test_an_adapter_that_a_person_added_to_a_format_1_release_counts_as_shipped(
    tiny_model, tiny_adapters, tmp_path, monkeypatch
):
    from enginesmith.pipeline.stages import publish

    details = publish.Details
    monkeypatch.setattr(publish, "Details", lambda shipped, **rest: details(**rest))
    run_build(write_recipe(tmp_path, tiny_model, adapters={"a": str(tiny_adapters["tone"])}))
    assert latest().shipped is None
    recipe = load_recipe(write_recipe(tmp_path, tiny_model))
    assert [*plan_run(recipe, open_store(), Options(scheduled=True)).plan.adapters] == ["a"]

    # Shipping another onto it must not settle that "a" is the recipe's.
    monkeypatch.setattr(publish, "Details", details)
    finish(start_ship(latest(), b=tiny_adapters["support"]))
    assert [*plan_run(recipe, open_store(), Options(scheduled=True)).plan.adapters] == ["a", "b"]


def test_runs_that_overlap_with_a_ship_neither_drop_its_adapter_nor_overrule_it(
    tiny_model, tiny_adapters, tmp_path
):
    recipe = write_recipe(tmp_path, tiny_model)
    base, store = run_build(recipe).publication.release, open_store()
    first, second = (start_ship(base, **{name: path}) for name, path in tiny_adapters.items())
    nightly = Runner(plan_run(load_recipe(recipe), store, Options(scheduled=True)))
    assert run_build(recipe, scheduled=True).summary.channel_outcome == "unchanged"

    assert finish(first).channel_outcome == "moved"
    assert finish(nightly).channel_outcome == "superseded"
    assert "other shipped adapters" in finish(second).failure.message
    assert latest().id == first.summary.release


def test_nothing_is_shipped_onto_an_engine_that_was_since_replaced(tiny_model, tmp_path):
    run = run_build(write_recipe(tmp_path, tiny_model))
    replace_engine(run, tmp_path)
    with pytest.raises(InputError, match="engine has been built again"):
        start_ship(run.publication.release)
