"""Each variant is laid over the recipe, key by key."""

import pytest

from enginesmith.errors import InputError
from enginesmith.fleet.nightly import load_recipes
from enginesmith.fleet.recipes import find_builds, upload_recipes
from enginesmith.recipe import load_variants
from enginesmith.recipe.parsing import parse_yaml
from enginesmith.recipe.variants import lay_over
from enginesmith.store import open_store

RECIPE = """
name: llama
model: org/llama
toolchain: {name: tensorrt_llm, version: 1.2.1, gpu: A100-80GB}
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="llama.yaml"):
        (tmp_path / name).write_text(RECIPE + text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("base", "keys", "expected"),
    [
        ("a: {b: 1, c: [1, 2]}", "a: {c: [3]}", "a: {b: 1, c: [3]}"),
        ("a: {b: 1, c: 2}\nd: 1", "a: {c: null}\nd: null", "a: {b: 1}"),
        ("toolchain: torch", "toolchain: {gpu: L4}", "toolchain: {name: torch, gpu: L4}"),
        ("draft: {model: a, tokens: 2}", "draft: b", "draft: {model: b, tokens: 2}"),
        (
            "adapters: {a: x}",
            "adapters: {a: {merge: true}}",
            "adapters: {a: {source: x, merge: true}}",
        ),
        ("build: trtllm-build --a 1 --b_c 2", "build: {--b-c: 3}", "build: {a: 1, b_c: 3}"),
        ("build: {a: 1, b: 2}", "build: --b 3", "build: {a: 1, b: 3}"),
        ("build: --a 1 --b 2", "build: {a: null}", "build: {b: 2}"),
        (
            "serving: {decoupled_mode: true}",
            "serving: {streaming: false}",
            "serving: {streaming: false}",
        ),
    ],
)
def test_keys_meet_however_they_are_written(base, keys, expected):
    assert lay_over(parse_yaml(base, ""), parse_yaml(keys, "")) == parse_yaml(expected, "")


def test_variants_keep_their_order_also_when_one_is_chosen_and_uploaded(write):
    path = write("variants: {tp2: {tp_size: 2}, small: {toolchain: {gpu: A100-40GB}}, '1': }")
    recipes = load_variants(path)
    assert [(r.variant_name, r.tp_size, r.toolchain.gpu, r.toolchain.version) for r in recipes] == [
        ("tp2", 2, "A100-80GB", "1.2.1"),
        ("small", 1, "A100-40GB", "1.2.1"),
        ("1", 1, "A100-80GB", "1.2.1"),
    ]
    store = open_store()
    for only, expected in ((None, recipes), ("small", recipes[1:2])):
        sent = upload_recipes(load_variants(path, only), store)
        assert [r for r, _ in find_builds(sent, None, store, {}, None, (), only)] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("variants: [a, b]", "expected a mapping from names"),
        ("variants: {TP2: {}}", "'TP2' is not a valid name"),
        ("variants: {a: 2}", "variants.a: expected a mapping"),
        ("variants: {a: {name: b}}", "only the recipe itself can have `name`"),
        ("variants: {a: {}, b: {tp_sise: 2}}", r"^variant b: .*Did you mean 'tp_size'\?$"),
        ("dtyp: auto\nvariants: {a: {}, b: {}}", r"^[^\n]*yaml: unknown key 'dtyp'[^\n]*$"),
        ("variants: {a: {}, b: {toolchain: torch}}", "both torch and tensorrt_llm"),
        ("variant: {a: {}}", "Did you mean 'variants'"),
        (f"variants: {dict.fromkeys(range(33), {})}", "33 variants, over the limit of 32"),  # noqa: RUF024
    ],
)
def test_a_mistake_names_its_variant(write, text, message):
    with pytest.raises(InputError, match=message):
        load_variants(write(text))


def test_an_unknown_variant_is_refused(write):
    with pytest.raises(InputError, match=r"no variant 'tp3'. Did you mean 'tp2'"):
        load_variants(write("variants: {tp2: {}}"), "tp3")
    with pytest.raises(InputError, match="no variant 'tp2'"):
        load_variants(write(""), "tp2")


def test_the_nightly_takes_variants_of_one_target_but_not_two_files(write):
    first = write("variants: {a: {}, b: {tp_size: 2}, c: {toolchain: {gpu: L4}}}")
    other_gpu = write("variants: {d: {toolchain: {gpu: L40S}}}", "other.yaml")
    assert [len(found) for found in load_recipes([first, other_gpu]).values()] == [3, 1]
    clashing = load_recipes([first, write("", "plain.yaml")])
    assert all("Make them `variants`" in failure.message for failure in clashing.values())
