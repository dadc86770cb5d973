"""Reading flags, and the engine key's promise: equal meanings, equal keys, and no others."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginesmith.errors import InputError
from enginesmith.toolchains.flags import KNOWN_FLAGS, fit_lora, read_flags
from enginesmith.toolchains.flags.table import flags_of
from enginesmith.toolchains.trtllm.versions import series_of
from tests.trtllm.standin import HERE
from tests.trtllm.support import NEW, OLD, lora, plan

COMMANDS = HERE / "site" / "tensorrt_llm" / "commands"
UPSTREAM = json.loads((COMMANDS / "flags.json").read_text())
BUILT_SIZES = HERE.parents[1] / "fixtures" / "trtllm-build-sizes.csv"
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
versions = st.sampled_from([OLD, "0.18.2", "0.20.0", NEW])
on_or_off = st.sampled_from(["enable", "disable"])
recipes = st.fixed_dictionaries(
    {"max_seq_len": st.integers(1, 9000), "max_batch_size": st.integers(1, 64)},
    optional={
        "max_input_len": st.integers(1, 16),
        "max_num_tokens": st.integers(16, 20000),
        "max_beam_width": st.integers(1, 4),
        "tokens_per_block": st.sampled_from([16, 32, 64, 128]),
        "gemm_plugin": st.sampled_from(["auto", "disable"]),
        "kv_cache_type": st.sampled_from(["paged", "continuous"]),
        "context_fmha": on_or_off,
        "remove_input_padding": on_or_off,
        "use_paged_context_fmha": on_or_off,
        "multiple_profiles": on_or_off,
        "reduce_fusion": on_or_off,
        "gather_generation_logits": st.just(True),
        "lora_target_modules": st.lists(
            st.sampled_from(["attn_q", "attn_v", "attn_dense", "mlp_gate"]), min_size=1
        ),
    },
)


@pytest.mark.parametrize(
    "written",
    [
        "--max_batch_size 8 --fast_build --lora_target_modules attn_q mlp_gate",
        "trtllm-build \\\n  --max_batch_size=8 \\\n --fast_build # it's quicker\n"
        "  # --workers 2\n--lora_target_modules 'attn_q' mlp_gate",
        "/usr/bin/trtllm-build \\ --max-batch-size 8 \\ --fast_build --max_batch_size 8 "
        "--lora_target_modules=attn_q mlp_gate",
        {
            "--max_batch_size": "8",
            "fast-build": True,
            "lora_target_modules": ["attn_q", "mlp_gate"],
            "max_seq_len": None,
        },
    ],
)
def test_a_mapping_and_a_pasted_command_read_alike(written):
    assert read_flags(written) == {
        "max_batch_size": 8,
        "fast_build": True,
        "lora_target_modules": ["attn_q", "mlp_gate"],
    }


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("--max_batch_sise 8", "Did you mean 'max_batch_size'"),
        ("--max_batch 8", "unknown flag 'max_batch'"),
        ("--strip_plan", "remove strip_plan"),
        ("--tp_size 2", "top of the recipe"),
        ("--lora_dir a b", "`adapters`"),
        ("--dtype bfloat16", "set `dtype`"),
        ("--max_batch_size 8 --max_batch_size 16", "given twice"),
        ("--max_batch_size 0", "whole number from 1"),
        ("--max_batch_size $BATCH", "is '\\$BATCH'.*set the variable"),
        ("--max_batch_size", "found no number"),
        ({"max_seq_len": 2**31}, "to 16,777,216"),
        ({"max_seq_len": 1.5}, "whole number"),
        ({"gemm_plugin": {"a": 1}}, "Use one of auto"),
        ({"lora_target_modules": []}, "one or more"),
        ("--lora_target_modules q_proj", "cannot be 'q_proj'"),
        ("--gemm_plugin auto; rm -rf x", "another command, at 'rm'"),
        ("--fast_build maybe", "either true or false"),
        ("max_batch_size 8", "expected a flag"),
        ("--max_batch_size 8 # folded by YAML --max_seq_len 64", "--max_seq_len follows a #"),
        ("--gemm_plugin 'auto", "Check the quotes"),
        ("--paged_kv_cache disable --kv_cache_type paged", "Keep one"),
        ("--max_output_len 10 --max_seq_len 2000", "means max_seq_len 1034"),
    ],
)
def test_bad_flags_are_refused(written, words):
    with pytest.raises(InputError, match=words):
        plan(written)


def test_old_spellings_are_translated_and_noted():
    old = plan(
        "--max_input_len 3000 --max_output_len 2048 --paged_kv_cache enable --max_draft_len 4 "
        "--use_custom_all_reduce disable"
    )
    new = plan(
        "--max_input_len 3000 --max_seq_len 5048 --max_draft_len 4 "
        "--speculative_decoding_mode draft_tokens_external"
    )
    assert (old.flags, old.command, new.warnings) == (new.flags, new.command, ())
    noted = {warning.split()[1] for warning in old.warnings}
    assert noted == {"max_output_len", "paged_kv_cache", "max_draft_len", "use_custom_all_reduce"}


@pytest.mark.parametrize(("version", "label"), [(OLD, "0.16"), (NEW, "1.2")])
def test_the_table_agrees_with_upstream(version, label):
    theirs = UPSTREAM[label]
    assert theirs.keys() <= KNOWN_FLAGS
    assert flags_of(series_of(version)).keys() >= theirs.keys() & (
        flags_of((0, 16)).keys() | flags_of((1, 2)).keys()
    )
    unset = {"kv_cache_type": "paged", "gemm_plugin": "disable"}
    for name, ours in flags_of(series_of(version)).items():
        assert ours.default == unset.get(name, theirs[name]["default"]), name
        assert sorted(ours.options) == sorted(theirs[name].get("choices", ())), name
        assert ours.touches_engine == theirs[name]["affects_engine"], name


@seeded
@given(flags=recipes, version=versions, random=st.randoms(use_true_random=False))
def test_equal_meanings_give_equal_keys(flags, version, random):
    respelled = {"workers": 2, "log_level": "verbose", "nccl_plugin": "disable", "enable_xqa": True}
    for name, flag in flags_of(series_of(version)).items():
        if flag.default not in (None, False) and "lora" not in name and random.random() < 0.5:
            respelled.setdefault(name, flag.default)
    respelled.pop("max_input_len", None)
    respelled |= {"logits_dtype": "float32"} | flags
    if "kv_cache_type" in flags:
        respelled["paged_kv_cache"] = respelled.pop("kv_cache_type") == "paged"
    if (output := flags["max_seq_len"] - flags.get("max_input_len", 1024)) > 0:
        respelled["max_output_len"] = output
        del respelled["max_seq_len"]
    synonyms = {"auto": "float16", "enable": "on", "disable": "false"}
    words = []
    for name, value in random.sample(sorted(respelled.items()), len(respelled)):
        if isinstance(value, list):
            value = " ".join(random.sample(value, len(value)))
        words.append(f"--{name}{random.choice(' =')}{synonyms.get(value, value)}")
    assert plan(" ".join(words), version, tp_size=2).flags == plan(flags, version, tp_size=2).flags


@seeded
@given(flags=recipes, version=versions, tp_size=st.sampled_from([1, 2]))
def test_the_command_builds_the_engine_that_the_key_describes(flags, version, tp_size):
    first = plan(flags, version, tp_size=tp_size)
    again = read_flags(" ".join(first.command[5:]))
    again["max_input_len"] = flags.get("max_input_len")  # as a default, it is never refused
    assert plan(again, version, tp_size=tp_size).flags == first.flags


def test_sizes_resolve_as_in_the_builder():
    """The rows are what the size arithmetic of upstream's 0.16.0.dev2024121000 gave when run."""
    rows = list(csv.DictReader(BUILT_SIZES.read_text().splitlines()))
    assert len(rows) == 60
    for row in rows:
        flags, factor = row.pop("flags"), row.pop("rope_factor")
        scaling = {"type": "linear", "factor": float(factor)} if factor else None
        planned = plan(flags, OLD, model={"max_positions": 2049, "rope_scaling": scaling}).flags
        assert {name: str(planned[name] or "") for name in row} == row, flags


# The builder overwrites the first four, and this model or GPU cannot have the others.
NO_EFFECT = {"use_fused_mlp", "nccl_plugin", "paged_state", "lora_ckpt_source"}
IMPOSSIBLE = {"pp_reduce_scatter", "streamingllm", "gpt_attention_plugin", "lora_plugin"}


@pytest.mark.parametrize("version", [OLD, NEW])
def test_every_flag_that_touches_the_engine_changes_the_key(version):
    base = {"max_seq_len": 4096, "lora_target_modules": ["mlp_gate"], "reduce_fusion": "enable"}
    base |= {"use_paged_context_fmha": "disable"}
    options = {"version": version, "gpu": "H100-80GB", "tp_size": 2, "quantization": "fp8"}
    start = plan(base, **options).flags
    keys = [start]
    for name, flag in flags_of(series_of(version)).items():
        if not flag.touches_engine or name in NO_EFFECT | IMPOSSIBLE:
            continue
        if flag.kind == "number":
            change = {name: 2 * start[name] or 2}
        elif flag.kind == "switch":
            change = {name: True}
        else:
            others = (option for option in flag.options if option not in ("auto", start[name]))
            change = {name: next(others)}
        if name in ("max_draft_len", "speculative_decoding_mode"):
            change |= {"max_draft_len": len(name), "use_paged_context_fmha": None}
        changed = plan(base | change, **options).flags
        assert changed[name] != start[name], name
        assert changed not in keys, name
        keys.append(changed)
    assert len(keys) > 35


def test_unset_sizes_follow_the_model():
    assert plan().limits.model_dump() == {
        "max_batch_size": 2048,
        "max_input_len": 1024,
        "max_seq_len": 131072,
        "max_num_tokens": 8192,
    }
    linear = {"max_positions": 4096, "rope_scaling": {"rope_type": "linear", "factor": 2.5}}
    assert plan(model=linear).limits.max_seq_len == 10240
    assert (plan(version=OLD).flags["tokens_per_block"], plan().flags["tokens_per_block"]) == (
        64,
        32,
    )


def test_lora_room_is_derived_or_reserved():
    needed = lora("attn_q", "mlp_gate", rank=16)
    assert fit_lora({}, needed) == lora("attn_k", "attn_q", "attn_v", "mlp_gate", rank=16)
    assert fit_lora({"max_lora_rank": 64}, None) is None
    reserved = "--lora_target_modules attn_v mlp_gate attn_dense --max_lora_rank 32"
    keys = [plan(reserved, lora=each).flags for each in (None, needed, lora("attn_dense"))]
    assert keys[0] == keys[1] == keys[2]
    assert keys[0]["lora_plugin"] == "float16"
    assert "--lora_dir" not in plan(lora=needed).command


@pytest.mark.parametrize(
    ("flags", "needed", "words"),
    [
        ("--max_lora_rank 4", lora("attn_q"), "max_lora_rank is 4, but an adapter has rank 8"),
        ("--lora_target_modules attn_q", lora("attn_v", "mlp_gate"), "lacks mlp_gate,"),
        ("--lora_plugin disable", lora("attn_q"), "merge: true"),
        ("--lora_plugin auto", None, "nothing says which modules"),
    ],
)
def test_lora_misfits_are_refused(flags, needed, words):
    with pytest.raises(InputError, match=words):
        plan(flags, lora=needed)


def test_a_draft_sets_the_flags_of_both_engines():
    target = plan("--max_seq_len 100 --max_batch_size 2", OLD, draft_tokens=4)
    assert target.limits.max_seq_len == 104
    command = " ".join(target.command)
    for part in ("--max_seq_len 100", "--max_draft_len 4", "mode draft_tokens_external"):
        assert part in command
    draft = plan("", OLD, is_draft=True).flags
    assert draft["use_paged_context_fmha"] == target.flags["use_paged_context_fmha"] == "enable"
    assert draft["speculative_decoding_mode"] is None
