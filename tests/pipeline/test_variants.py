"""A recipe's variants go through the real flow."""

import pytest

from enginesmith.errors import InputError
from enginesmith.registry import Registry
from enginesmith.store import open_store
from tests.support.cli import enginesmith_json
from tests.support.pipeline import write_recipe

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("prefect_server")]


def test_variants_share_stages_fail_alone_and_keep_shipped_adapters(
    tiny_model, tiny_adapters, tmp_path, prefect_environment
):
    from enginesmith.flows.build import build_engine
    from enginesmith.flows.nightly import rebuild_all

    (recipes := tmp_path / "recipes").mkdir()
    variants = {"odd": {"tp_size": 7}, "small": {"build": {"max_batch_size": 2}}, "plain": {}}
    recipe = write_recipe(recipes, tiny_model)
    recipe.write_text(recipe.read_text() + f"variants: {variants}")

    built = enginesmith_json("build", recipe, expect=2, env=prefect_environment)
    odd, small, plain = built["variants"].values()
    assert built["error"].startswith("1 of 3 variants failed.\nvariant odd: ")
    assert (odd["release"], plain["error"]) == (None, None)
    assert [(v["stages"]["convert"], v["stages"]["build"]) for v in (small, plain)] == [
        ("ran", "ran"),
        ("cached", "ran"),
    ]
    fetched = enginesmith_json("fetch", "tiny", tmp_path / "dest")
    assert (fetched["variant"], fetched["release"]) == ("small", small["release"])
    reports = enginesmith_json("report", "tiny", "-o", tmp_path / "out")["variants"]
    assert reports["plain"]["report"] == str(tmp_path / "out" / "plain" / "report.html")
    planned = enginesmith_json("plan", recipe, "--variant", "plain")["variants"]
    assert {name: plan["release"] for name, plan in planned.items()} == {"plain": plain["release"]}

    build_engine("tiny@latest", {"tone": str(tiny_adapters["tone"])}, variant="plain")
    with pytest.raises(InputError, match="1 of 3 variants failed"):
        build_engine(str(recipe))
    del variants["odd"]
    recipe.write_text(write_recipe(recipes, tiny_model).read_text() + f"variants: {variants}")
    rows = rebuild_all(str(recipes))
    assert [(row["variant"], row["outcome"]) for row in rows] == [
        ("small", "unchanged"),
        ("plain", "unchanged"),
    ]
    registry = Registry(open_store())
    assert [[*registry.last("tiny", name).adapters] for name in variants] == [[], ["tone"]]
