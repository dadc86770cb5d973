"""An upgrade rebuilds nothing: keys keep the values that format 1 gave them."""

import json
from pathlib import Path

import pytest

from enginesmith.pipeline.planning import make_plan
from enginesmith.recipe import parse_recipe
from enginesmith.store import open_store
from tests.support.models import FIXTURES

CASES = json.loads(Path(__file__).with_name("keys.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_has_the_keys_that_it_was_released_with(name):
    plan = make_plan(parse_recipe(CASES[name]["recipe"], FIXTURES), open_store())
    assert {
        "source": plan.keys["source"],
        "checkpoints": [part.checkpoint_key for part in plan.parts],
        "engines": [part.engine_key for part in plan.parts],
        "tokenizer": plan.model.tokenizer_key,
        "adapters": {name: plan.adapter_key(name) for name in plan.adapters},
    } == CASES[name]["keys"]
