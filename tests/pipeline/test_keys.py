import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from enginesmith.pipeline.chain import keys_of
from enginesmith.pipeline.planning import make_plan
from enginesmith.recipe import parse_recipe
from enginesmith.store import open_store
from tests.support.models import write_adapter, write_model

A100 = {"name": "tensorrt_llm", "version": "1.2.1", "gpu": "A100-80GB"}
SEEDED = settings(
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
CHOICES = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["float16", "bfloat16"]),
        "tp_size": st.sampled_from([1, 2]),
        "pp_size": st.sampled_from([1, 2]),
        "toolchain": st.sampled_from([{"name": "torch"}, A100, A100 | {"gpu": "A100-40GB"}]),
        "build": st.fixed_dictionaries(
            {"max_batch_size": st.integers(1, 3), "max_seq_len": st.sampled_from([256, 512])}
        ),
    }
)


@pytest.fixture
def keys(tiny_model):
    def keys(**recipe):
        recipe = parse_recipe({"name": "tiny", "model": str(tiny_model)} | recipe, Path.cwd())
        return keys_of(make_plan(recipe, open_store()))

    return keys


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


@SEEDED
@given(first=CHOICES, second=CHOICES)
def test_a_key_changes_exactly_when_its_inputs_do(keys, first, second):
    differing = changed(first, second)
    expected = {"engine", "release"} if differing else set()
    expected |= {"checkpoint"} if differing & {"dtype", "tp_size", "pp_size"} else set()
    assert changed(keys(**first), keys(**second)) == expected


@SEEDED
@given(recipe=CHOICES, random=st.randoms(use_true_random=False))
def test_the_spelling_of_flags_is_not_an_input(keys, recipe, random):
    flags = [*recipe["build"].items(), ("workers", random.randint(1, 8))]
    random.shuffle(flags)
    pasted = " ".join(f"--{name}{random.choice(' =')}{value}" for name, value in flags)
    assert keys(**recipe | {"build": pasted}) == keys(**recipe)


def test_auto_is_the_models_own_dtype(keys):
    assert keys(dtype="auto") == keys(dtype="bfloat16")


def test_new_weights_change_every_key(keys, tmp_path):
    other = write_model(tmp_path / "other", seed=1)
    assert changed(keys(), keys(model=str(other))) == {"source", "checkpoint", "engine", "release"}


def test_an_adapter_that_fits_needs_no_new_engine(keys, tiny_model, tiny_adapters, tmp_path):
    support, tone = map(str, tiny_adapters.values())
    small = str(write_adapter(tmp_path / "small", tiny_model, rank=4, modules=["q_proj"]))
    large = str(write_adapter(tmp_path / "large", tiny_model, rank=16))
    before = keys(adapters={"a": support})
    assert changed(before, keys(adapters={"a": tone})) == {"release"}
    assert changed(before, keys(adapters={"a": support, "b": small})) == {"release"}
    assert changed(before, keys(adapters={"a": large})) == {"engine", "release"}


def test_a_merged_adapter_is_part_of_the_checkpoint(keys, tiny_adapters):
    support, tone = ({"source": str(path), "merge": True} for path in tiny_adapters.values())
    before = keys(adapters={"a": support})
    assert changed(before, keys(adapters={"a": tone})) == {"checkpoint", "engine", "release"}
    assert keys(adapters={"a": support, "b": tone}) == keys(adapters={"a": tone, "b": support})


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("chat_template.jinja", "{{ messages }}"),
        ("generation_config.json", json.dumps({"eos_token_id": 2})),
        ("LICENSE", "New terms"),
    ],
)
def test_a_small_file_makes_a_new_release_of_the_same_engine(
    keys, tiny_model, tmp_path, file, text
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / file).write_text(text)
    assert changed(keys(), keys(model=str(model))) == {"release"}


def test_the_name_the_suite_and_serving_belong_to_the_release_alone(keys):
    triton = {"runtimes": ["cpp", "triton"]}
    assert changed(keys(), keys(name="other")) == {"release"}
    assert changed(keys(), keys(validate={"max_new_tokens": 8})) == {"release"}
    assert changed(keys(validate=triton), keys(validate=triton, serving={"streaming": False})) == {
        "release"
    }
    assert keys(validate={"runtimes": ["cpp", "python"], "timeout_seconds": 5}) == keys()
