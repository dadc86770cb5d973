"""One run of `plan` reports everything that is wrong, and shows what it made of the rest."""

import json

import pytest

from enginesmith.cli.recipes import plan as plan_command
from enginesmith.errors import InputError
from tests.support.models import FIXTURES

A100 = {"name": "tensorrt_llm", "version": "1.2.1", "gpu": "A100-80GB"}
LLAMA = str(FIXTURES / "models" / "llama-gqa")


@pytest.fixture
def plan(tmp_path, home, capsys):
    def plan(as_json=True, **keys):
        path = tmp_path / "recipe.yaml"
        path.write_text(json.dumps({"name": "a", "model": LLAMA, "toolchain": A100} | keys))
        plan_command(path, as_json=as_json)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return plan


def mistakes(plan, **keys):
    with pytest.raises(InputError) as refusal:
        plan(**keys)
    return str(refusal.value).splitlines()


def assert_one_line_each(lines, *expected):
    assert [sum(words in line for line in lines) for words in expected] == [1] * len(expected), (
        lines
    )
    assert len(lines) == len(expected), lines


def test_every_kind_of_mistake_is_reported_in_one_run(plan, tmp_path):
    lines = mistakes(
        plan,
        name="My Model",
        tp_sise=3,
        pp_size=3,
        dtype="fp16",
        toolchain=A100 | {"gpu": "A100"},
        build="trtllm-build --output_dir x --max_batch_sise 8 --tokens_per_block 48 --lora_dir a "
        "--max_seq_len 64",
        adapters={"lost": "./absent", "empty": str(tmp_path)},
        validate={
            "runtimes": ["ccp", "triton"],
            "prompts": [[1, 999], [1] * 70],
            "prompts_file": "none.txt",
            "max_new_tokens": 0,
        },
        serving={"max_tokens_in_paged_kv_cache": 8, "python_instance": 2},
    )
    assert_one_line_each(
        lines,
        "'My Model' is not a valid name",
        "unknown key 'tp_sise'",
        "tp_size 3 does not divide",
        "pp_size 3 does not divide",
        "dtype: expected",
        "A100-40GB or A100-80GB",
        "unknown flag 'max_batch_sise'",
        "tokens_per_block is 48",
        "absent does not exist",
        "adapter_config.json",
        "no runtime 'ccp'",
        "token id 999",
        "prompt 2 has 70 tokens",
        "none.txt",
        "max_new_tokens",
        "unknown key 'python_instance'",
        "kv_cache_max_tokens (8)",
    )


def test_mistakes_that_need_no_model_are_found_without_one(plan):
    lines = mistakes(plan, model="./absent", build="--bogus", toolchain=A100 | {"gpu": "H100"})
    assert_one_line_each(lines, "absent does not exist", "'bogus'", "H100-80GB or H100-NVL")


def test_a_wrong_toolchain_hides_no_other_mistake(plan):
    lines = mistakes(
        plan, toolchain=A100 | {"name": "trtllm", "version": "0.9"}, quantization="fp8"
    )
    assert_one_line_each(lines, "toolchain.name", "0.9.0 is not supported", "needs FP8")


def test_a_draft_and_a_long_text_prompt_are_checked_with_the_rest(plan, tiny_model):
    lines = mistakes(
        plan,
        model=str(tiny_model),
        toolchain="torch",
        build="--max_seq_len 32 --bogus",
        draft={"model": str(tiny_model), "build": "--other"},
        validate={"prompts": ["word " * 40]},
    )
    assert_one_line_each(lines, "'bogus'", "draft: build: unknown flag 'other'", "prompt 1 has")


def test_a_draft_has_no_notes_on_flags_that_nobody_gave(plan):
    warnings = plan(draft=LLAMA, build="--max_batch_size 2 --max_seq_len 64")["warnings"]
    assert not [warning for warning in warnings if "build:" in warning]


def test_a_pasted_command_chooses_an_unstated_dtype(plan):
    model = json.loads((FIXTURES / "models" / "llama-gqa" / "config.json").read_text())
    other = "float16" if "bfloat16" in model.values() else "bfloat16"
    pasted, stated = plan(build=f"--gemm_plugin {other}"), plan(build="--gemm_plugin", dtype=other)
    assert pasted["keys"] == stated["keys"]
    assert f"dtype is {other}, which the flags" in pasted["warnings"][0]
    (line,) = mistakes(plan, build=f"--gemm_plugin {other}", dtype="float32")
    assert "the engine's dtype is float32" in line


def test_serving_without_triton_is_warned_of(plan):
    def is_warned(runtimes):
        document = plan(serving={"decoupled_mode": False}, validate={"runtimes": runtimes})
        return any("serving has no effect" in warning for warning in document["warnings"])

    assert (is_warned(["cpp"]), is_warned(["triton"])) == (True, False)


def test_plan_shows_the_gpus_memory_and_the_prompts(plan, tmp_path, tiny_model):
    (tmp_path / "p.json").write_text(json.dumps(["Grüße", "\x1b[2Jb", [1, 2], "d"], indent=2))
    keys = {
        "model": str(tiny_model),
        "build": "--max_seq_len 100 --max_batch_size 8",
        "validate": {"runtimes": ["triton"], "prompts_file": "p.json"},
        "serving": {"kv_cache_max_tokens": 450},
    }
    document = plan(**keys)
    assert document["prompts"]["count"] == 4
    assert (document["gpu_memory"]["total_bytes"], document["gpu_memory"]["sequences"]) == (
        80 << 30,
        4,
    )
    text = plan(as_json=False, **keys)
    assert "so 4 of the longest sequences (100 tokens) fit at once" in text
    assert 'prompts: 4 of your own\n  "Grüße"\n  "\\u001b[2Jb"\n  [1, 2]\n' in text
    assert plan(toolchain="torch")["gpu_memory"] is None
