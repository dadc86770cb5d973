import subprocess
import sys

import pytest

from enginesmith.engine.info import LoraCapacity
from enginesmith.errors import InputError
from enginesmith.model.config import read_model
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.interface import EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.models import FIXTURES

MODEL = read_model(FIXTURES / "models/llama-gqa").model_copy(update={"max_positions": 4096})
LORA = LoraCapacity(modules=("attn_q", "attn_v"), max_rank=8)


def plan(flags="", model=None, **fields):
    request = EngineRequest(
        model=MODEL.model_copy(update=model), dtype="float16", flags=flags, **fields
    )
    return load_toolchain(ToolchainSettings()).plan(request)


@pytest.mark.parametrize(
    ("flags", "model", "batch_input_seq_tokens"),
    [
        ("", {}, (8, 511, 512, 4096)),
        ("", {"max_positions": 256}, (8, 255, 256, 2048)),
        ("--max_input_len 1024", {}, (8, 1024, 1536, 8192)),
        ("--max_input_len 100 --max_output_len 28", {}, (8, 100, 128, 1024)),
        ("--max_output_len 28", {"max_positions": 256}, (8, 228, 256, 2048)),
        ("--max_output_len 1024", {}, (8, 1024, 2048, 8192)),
        ("--max_num_tokens 64 --max_batch_size 2", {}, (2, 64, 512, 64)),
        (
            "--max_seq_len 8192",
            {"rope_scaling": {"type": "linear", "factor": 2}},
            (8, 8191, 8192, 8192),
        ),
    ],
)
def test_limits(flags, model, batch_input_seq_tokens):
    assert tuple(plan(flags, model).limits.model_dump().values()) == batch_input_seq_tokens


@pytest.mark.parametrize(
    "flags",
    [
        {"max_batch_size": "8", "max_seq_len": 512},
        "trtllm-build --max_input_len=512 --max_seq_len 512 --workers 4 --log_level verbose",
        "--max_input_len 511 --max_output_len 1 --max_num_tokens 128000",
        "--gemm_plugin auto --use_custom_all_reduce disable --paged_kv_cache enable",
        "--lora_plugin auto --max_lora_rank 8 --max_draft_len 0",
        "--lora_plugin float16 --lora_target_modules attn_v attn_k attn_q",
    ],
)
def test_equal_meanings_give_equal_flags(flags):
    assert plan(flags, lora=LORA).flags == plan(lora=LORA).flags


def test_whatever_shapes_the_engine_changes_the_flags():
    changes = ["max_batch_size 4", "max_input_len 99", "max_seq_len 99", "max_num_tokens 999"]
    changes += ["max_lora_rank 16", "lora_target_modules attn_q mlp_gate", "max_draft_len 3"]
    plans = [plan(f"--{change}", lora=LORA) for change in changes]
    plans += [plan(), plan(lora=LORA), plan(draft_tokens=2)]
    assert len({str(each.flags) for each in plans}) == len(plans)


def test_flags_that_mean_nothing_here_are_named():
    [warning] = plan("--gemm_plugin auto --tokens_per_block 32 --workers 2").warnings
    assert "no use for gemm_plugin, tokens_per_block, workers;" in warning


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"flags": "--max_bach_size 4"}, "Did you mean 'max_batch_size'"),
        ({"flags": "--strip_plan"}, "remove strip_plan"),
        ({"flags": "--max_batch_size 0"}, "whole number"),
        ({"flags": "--max_seq_len 4097"}, "context of 4096"),
        ({"flags": "--max_seq_len 1"}, "from 2"),
        ({"flags": "--max_output_len 5000"}, "context of 4096"),
        ({"flags": "--max_input_len 600 --max_seq_len 512"}, "only 512"),
        ({"flags": "--max_input_len 300 --max_num_tokens 200"}, "prompts of only 200"),
        ({"flags": "--max_num_tokens 4"}, "a batch of 8"),
        ({"flags": "--max_draft_len 2", "draft_tokens": 4}, "proposes 4"),
        ({"flags": "--max_lora_rank 4", "lora": LORA}, "has rank 8"),
        ({"flags": "--lora_plugin bfloat16", "lora": LORA}, "adapters are float16"),
        ({"flags": "--lora_target_modules attn_qkv"}, "no LoRA module attn_qkv"),
        ({"quantization": "fp8"}, "cannot quantize"),
        ({"model": {"family": None}}, "Set `toolchain` to tensorrt_llm"),
    ],
)
def test_refusals(arguments, reason):
    with pytest.raises(InputError, match=reason):
        plan(**arguments)


def test_an_unknown_gpu_is_refused_with_the_nearest():
    with pytest.raises(InputError, match="Did you mean A100-40GB or A100-80GB"):
        load_toolchain(ToolchainSettings(gpu="A100-60G"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"gpu": "A10G"}, "asks for A10G, but this worker"), ({"version": "1.0.0"}, "torch 1.0.0")],
)
def test_a_worker_refuses_a_target_that_it_is_not(settings, reason):
    with pytest.raises(InputError, match=reason):
        load_toolchain(ToolchainSettings(**settings)).measure()


def test_a_missing_compiler_is_named_before_any_work(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(InputError, match=r"C\+\+ compiler is needed.*apt install g\+\+"):
        load_toolchain(ToolchainSettings()).measure()


@pytest.mark.integration
def test_planning_and_measuring_import_no_torch():
    code = (
        "import sys; from tests.embedded.test_planning import *; plan();"
        "toolchain = load_toolchain(ToolchainSettings()); import enginesmith.runtimes;"
        "build = toolchain.measure()['torch']; assert 'torch' not in sys.modules;"
        "import torch; assert build == torch.__version__"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=FIXTURES.parent.parent).returncode == 0
