"""An upgrade rebuilds nothing: keys keep the values that format 1 gave them."""

import json
from pathlib import Path

import pytest

from enginesmith.pipeline.chain import keys_of
from enginesmith.pipeline.planning import make_plan
from enginesmith.pipeline.stages.build import engine_key
from enginesmith.pipeline.stages.convert import checkpoint_key
from enginesmith.pipeline.stages.download import Download
from enginesmith.pipeline.stages.lora import Lora
from enginesmith.recipe import parse_recipe
from enginesmith.store import open_store
from tests.support.models import FIXTURES

CASES = json.loads(Path(__file__).with_name("keys.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_has_the_keys_that_it_was_released_with(name):
    plan = make_plan(parse_recipe(CASES[name]["recipe"], FIXTURES), open_store())
    assert {
        "source": keys_of(plan)["source"],
        "checkpoints": [checkpoint_key(part) for part in plan.parts],
        "engines": [engine_key(part) for part in plan.parts],
        "tokenizer": Download(plan).outputs({})["tokenizer"].key,
        "adapters": {name: Lora(plan, name).key for name in plan.adapters},
    } == CASES[name]["keys"]
