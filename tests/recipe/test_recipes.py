import json
import time

import pytest

from enginesmith.errors import InputError
from enginesmith.recipe import load_recipe, parse_recipe
from enginesmith.toolchains.flags import read_flags
from tests.support.cli import enginesmith

MINIMAL = "name: tiny\nmodel: org/model\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return load_recipe(tmp_path / "recipe.yaml")

    return load


def test_only_name_and_model_are_required(load):
    recipe = load(MINIMAL)
    assert (recipe.dtype, recipe.tp_size, recipe.toolchain.name) == ("auto", 1, "torch")
    assert recipe.gate.runtimes == ("python", "cpp")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(load, encoding):
    text = MINIMAL + "# réglages\nvalidate:\n  prompts: [天空是蓝色的吗]\n"
    recipe = load(text.replace("\n", "\r\n"), encoding)
    assert recipe == load(text)
    assert recipe.gate.prompts == ("天空是蓝色的吗",)


def test_text_that_looks_like_another_type_stays_text(load):
    recipe = load(
        "name: 2024\nmodel: org/model\nrevision: 0123456\n"
        "toolchain: {name: tensorrt_llm, version: 1.10}\nadapters: {7: org/adapter}\n"
        "validate: {prompts: [no, 12:30, 1e3, 2026-01-01, [1, 17]]}\n"
    )
    assert (recipe.name, recipe.revision, recipe.toolchain.version) == ("2024", "0123456", "1.10")
    assert list(recipe.adapters) == ["7"]
    assert recipe.gate.prompts == ("no", "12:30", "1e3", "2026-01-01", (1, 17))


def test_relative_paths_start_at_the_recipes_folder(load, tmp_path):
    for folder in ("my model", "org/adapter"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    recipe = load(
        "name: a\nmodel: ./my model\nadapters: {here: org/adapter, hub: org/other}\n"
        "validate: {prompts: [zero], prompts_file: prompts.txt}\n"
    )
    assert recipe.model == str(tmp_path / "my model")
    assert [a.reference.scheme for a in recipe.adapters.values()] == ["folder", "hub"]
    assert recipe.gate.prompts == ("zero", "one", "two")


def test_a_loaded_recipe_means_the_same_on_another_machine(load, tmp_path):
    (tmp_path / "samples.txt").write_text("a sample\n")
    recipe = load(
        MINIMAL + "draft: org/draft\nquantization: {method: fp8, calibration: samples.txt}\n"
        "adapters: {a: {source: org/a, merge: true, subfolder: v2}}\n"
    )
    assert recipe.quantization.calibration == ("a sample",)
    for options in ({}, {"exclude_unset": True}):
        assert parse_recipe(recipe.model_dump(mode="json", **options), tmp_path / "x") == recipe


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("validate: {runtimes: cpp}", "validate: {runtimes: [cpp]}"),
        ("validate:\n  runtimes: cpp, triton", "validate: {runtimes: [cpp, triton]}"),
        ("validate:\n  prompts:\n  # - hello\n", "validate: {prompts: []}"),
        ("tp_size: 2\n---\n", "tp_size: 2"),
        ("tp_size:\t2\t# two", "tp_size: 2"),
        (
            "validate:\n\xa0\xa0prompts:\xa0[é\xa0b, '\xa0']\xa0\ntp_size:\xa02\xa0",
            'validate: {prompts: ["é\\_b", "\\_"]}\ntp_size: 2',
        ),
        (
            "validate: {prompts: [" + json.dumps("é😀 \\ud83d\\ude00") + ", 'a\\ud83d\\ude00']}",
            "validate: {prompts: ['é😀 \\ud83d\\ude00', 'a\\ud83d\\ude00']}",
        ),
        ("validate: {prompts_file: ~/p.txt}", "validate: {prompts: [at home]}"),
    ],
)
def test_a_recipe_as_people_type_it_reads_like_a_clean_one(
    load, tmp_path, monkeypatch, typed, clean
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "p.txt").write_text("at home\n")
    assert load(MINIMAL + typed) == load(MINIMAL + clean)


def test_a_comment_in_folded_flags_hides_only_its_own_line(load):
    text = "build: >\n  --max_batch_size 8\n\n  # lengths, é\n  --max_seq_len 128\ntp_size: 2\n"
    recipe = load("# réglages\n" + MINIMAL + text)
    assert read_flags(recipe.build) == {"max_batch_size": 8, "max_seq_len": 128}


def test_a_key_is_not_given_twice_beside_a_merge(load):
    with pytest.raises(InputError, match="'source' is given twice"):
        load(MINIMAL + "adapters:\n  a: &a {revision: v1}\n  b: {<<: *a, source: x, source: y}")


def test_anchors_and_merge_keys_work(load):
    recipe = load(
        MINIMAL + "adapters:\n  a: &a {source: org/a, revision: v1}\n  b: {<<: *a, revision: v2}"
    )
    assert (recipe.adapters["b"].source, recipe.adapters["b"].revision) == ("org/a", "v2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping"),
        ("- a\n", "must be a mapping"),
        ("name: tiny\n", "`model` is required"),
        (MINIMAL + "tp_sise: 2", "unknown key 'tp_sise'. Did you mean 'tp_size'"),
        (MINIMAL + "validate: {runtime: [cpp]}", "validate: unknown key 'runtime'. Did you mean"),
        (MINIMAL + "tp_size: 0", "tp_size: expected greater than or equal to 1, found 0"),
        (MINIMAL + "tp_size: true", "tp_size: expected a whole number"),
        (MINIMAL + "tp_size: 1.5", "tp_size: expected a valid integer"),
        (MINIMAL + "dtype: fp16", "dtype: expected 'auto', 'float16'"),
        (MINIMAL + "build: [a]", "build: expected a mapping of flags"),
        (MINIMAL + "name: again", "line 3: 'name' is given twice"),
        (MINIMAL + "\ttp_size: 2", "line 3, is not valid YAML"),
        (MINIMAL + "---\n" + MINIMAL, "line 4: a second recipe"),
        (MINIMAL + "revision: \x00", "not valid YAML"),
        (MINIMAL + "revision: !!python/name:os.system", "takes no YAML tag"),
        (MINIMAL + "adapters: {../up: org/a}", "not a valid name"),
        (MINIMAL + "adapters: {a: {source: org/a, subfolder: ../b}}", "must lie inside"),
        (MINIMAL + "validate: {prompts_file: absent.txt}", "Cannot read"),
        ("name: My Model\nmodel: org/model", "'My Model' is not a valid name"),
        ("name: a\nmodel: ./absent", "absent does not exist"),
        ("name: a\nmodel: recipe.yaml", "is a file"),
        ("name: a\nmodel: https://huggingface.co/org/model", "is a URL"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 300_000, "over the limit of 262,144 bytes"),
        ("build: " + "[" * 100_000, "nested more than 16"),
        ("build: &loop [*loop]", "nested more than 16"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "over 100,000 values",
        ),
        (f"validate: {{prompts: [&a {'x' * 40_000}, {'*a, ' * 50_000}]}}", "16,777,216 characters"),
        (f"validate: {{prompts: [{'a, ' * 10_001}]}}", "over the limit of 10,000"),
        ("".join(f"key{n}: 1\n" for n in range(15_000)), "And 14,950 more"),
        (f"adapters: {{{', '.join(f'a{n}: o/a' for n in range(4097))}}}", "limit of 4,096"),
        ("validate: {max_new_tokens: 1000000000}", "max_new_tokens: expected less than"),
        ("serving: {python_instances: 100000}", "python_instances: expected less than"),
        ("draft: {model: org/draft, tokens: 100000}", "draft.tokens: expected less than"),
    ],
    ids=lambda value: value[:20],
)
def test_limits_are_enforced_quickly(load, text, message):
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        load(MINIMAL + text)
    assert time.process_time() - start < 3


def test_init_writes_a_recipe_that_plans_and_never_overwrites(tmp_path, tiny_model):
    (tmp_path / "Modèle #1: v2").symlink_to(tiny_model)
    enginesmith("init", "Modèle #1: v2", "-o", "recipes/a.yaml", cwd=tmp_path)
    recipe = tmp_path / "recipes" / "a.yaml"
    assert load_recipe(recipe).model == str(tiny_model)
    assert "publish" in enginesmith("plan", recipe).stdout

    before = recipe.read_text()
    assert "already exists" in enginesmith("init", "org/other", "-o", recipe, expect=2).stderr
    assert recipe.read_text() == before
