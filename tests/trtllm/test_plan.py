"""What `plan` refuses and what it warns of, without a GPU."""

import pytest

from enginesmith.errors import InputError
from enginesmith.gpus import GPUS
from enginesmith.toolchains.estimates import GIB, estimate, gpu_memory
from enginesmith.toolchains.interface import EngineRequest
from tests.trtllm.support import LLAMA_3B, NEW, OLD, lora, plan, toolchain

ALL_SEVEN = lora(
    "attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_gate", "mlp_4h_to_h"
)
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_layers": 80,
    "num_heads": 64,
    "tied_embeddings": False,
}
USER_BUFFER = "--reduce_fusion enable --user_buffer enable --max_seq_len 4096"
INT8_CACHE = {"method": "int8_weight_only", "kv_cache": "int8"}


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("1.3.0rc1", "1.3 removed trtllm-build"),
        ("2.0", "1.3 removed trtllm-build"),
        ("0.15.0", "from 0.16 to 1.2"),
        ("0.22.0", "not supported"),
        ("latest", "exact one"),
        (None, "needs an exact `version`"),
    ],
)
def test_unsupported_versions_are_refused(version, words):
    with pytest.raises(InputError, match=words):
        toolchain(version)


def test_a_target_has_one_spelling():
    assert toolchain("0.16", "a100-80gb").target == toolchain("v0.16.0").target
    assert toolchain("0.17.0.post1").target.version == "0.17.0.post1"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpu": None}, "needs a `gpu`.*A100-80GB"),
        ({"gpu": "A100"}, "could be the A100-40GB or A100-80GB"),
        ({"gpu": "V100-32GB"}, "no longer runs"),
        ({"gpu": "T4", "dtype": "bfloat16"}, "no bfloat16"),
        ({"gpu": "A100-80GB MIG 3g.40gb", "tp_size": 2}, "MIG slices"),
        ({"gpu": "sm86-24GB", "quantization": "fp8"}, r"SM86-24GB \(SM 86\) lacks"),
        ({"gpu": "L4", "tp_size": 2, "flags": USER_BUFFER}, "user_buffer needs an H100"),
        (
            {"model": {"intermediate_size": 11008}, "tp_size": 4, "quantization": "int4_awq"},
            "11008 / 4 = 2752 wide.*or group_size 64",
        ),
        ({"tp_size": 5}, "1, 2, 4, 8"),
        ({"quantization": "fp8"}, r"FP8, which the A100-80GB \(SM 80\) lacks"),
        ({"quantization": {"method": "int4_awq", "kv_cache": "fp8"}}, "kv_cache fp8 needs FP8"),
        ({"flags": "--gemm_plugin fp8"}, "gemm_plugin fp8 needs FP8"),
        ({"flags": "--fp8_rowwise_gemm_plugin auto"}, "needs FP8"),
        ({"flags": "--use_fp8_context_fmha enable", "version": OLD}, "needs FP8"),
        ({"flags": "--gemm_plugin nvfp4", "gpu": "H100-80GB"}, "needs NVFP4"),
        ({"quantization": "int8_weight_only", "gpu": "B200"}, "no INT8 or INT4"),
        ({"version": OLD, "gpu": "B200"}, "0.17 or later"),
        ({"quantization": {"method": "int4_awq", "group_size": 32}}, "64 or 128"),
        ({"quantization": "int4_awq", "dtype": "float32"}, "not float32"),
        ({"quantization": INT8_CACHE, "draft_tokens": 3}, "Remove kv_cache"),
        (
            {"quantization": INT8_CACHE, "version": OLD, "flags": "--use_paged_context_fmha on"},
            "does not work with kv_cache int8",
        ),
        ({"flags": "--gemm_plugin float16", "dtype": "bfloat16"}, "dtype is bfloat16"),
        ({"flags": "--lora_plugin bfloat16", "lora": ALL_SEVEN}, "lora_plugin is bfloat16"),
        ({"flags": "--gather_all_token_logits", "draft_tokens": 4}, "gather_context_logits"),
        ({"flags": "--multiple_profiles enable --opt_num_tokens 8"}, "opt_num_tokens"),
        ({"flags": "--tokens_per_block 48"}, "power of two"),
        ({"flags": "--streamingllm enable"}, "only before 1.2"),
        ({"flags": "--pp_reduce_scatter enable"}, "MixtralForCausalLM"),
        ({"flags": "--kv_cache_type disabled", "lora": ALL_SEVEN}, "LoRA crashes"),
        ({"flags": "--gpt_attention_plugin disable"}, "needs gpt_attention_plugin"),
        ({"flags": "--speculative_decoding_mode lookahead_decoding"}, "needs max_draft_len"),
        ({"flags": "--speculative_decoding_mode medusa"}, "extra heads"),
        ({"flags": "--max_draft_len 2", "draft_tokens": 4}, "draft.tokens is 4"),
        ({"flags": "--kv_cache_type continuous", "is_draft": True}, "needs kv_cache_type paged"),
        ({"flags": "--max_input_len 900 --max_num_tokens 800", "version": OLD}, "without chunked"),
        ({"model": {"architecture": "Qwen3ForCausalLM"}, "version": "0.21.0"}, "1.0 or later"),
        ({"model": LLAMA_70B, "tp_size": 2}, r"66.7 GiB for weights \+ 20.0 GiB .* has 80 GiB"),
        ({"flags": "--max_seq_len 400000", "gpu": "A100-40GB"}, "Lower max_seq_len"),
    ],
)
def test_what_is_sure_to_fail_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        plan(**options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"version": OLD, "lora": ALL_SEVEN},
        {"version": OLD, "tp_size": 2, "lora": lora("attn_q", "attn_dense", "mlp_gate")},
        {"tp_size": 2, "lora": ALL_SEVEN},
        {"quantization": {"method": "fp8", "calibration": "prompts.txt"}, "gpu": "H100-80GB"},
        {"quantization": INT8_CACHE | {"calibration": "prompts.txt"}},
        {"model": LLAMA_70B, "tp_size": 4},
        {"model": LLAMA_70B, "quantization": "int4_weight_only", "flags": "--max_seq_len 8192"},
    ],
)
def test_what_works_gets_no_warning(options):
    assert plan(**options).warnings == ()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": {"head_size": 100}}, "head size, 100"),
        ({"model": {"max_positions": 4096}, "flags": "--max_seq_len 5000"}, "context of 4096"),
        ({"flags": "--max_num_tokens 128000"}, "Above 16384"),
        ({"flags": "--max_input_len 9000"}, "need chunked context"),
        ({"flags": "--max_input_len 9000", "version": OLD}, "max_num_tokens is raised"),
        ({"flags": "--kv_cache_type continuous"}, "In-flight batching"),
        ({"flags": "--kv_cache_type disabled"}, "only one token"),
        ({"quantization": "int4_awq"}, "cnn_dailymail"),
        ({"quantization": {"method": "int4_awq", "calibration": "a"}, "gpu": "B200"}, "INT4"),
        ({"flags": "--gemm_swiglu_plugin fp8", "gpu": "H100-80GB"}, "only FP8 weights"),
        ({"model": LLAMA_70B, "tp_size": 2, "flags": "--max_seq_len 32768"}, "too little"),
        ({"model": LLAMA_70B | {"family": None}}, "too little"),
        ({"model": {"num_kv_heads": 2}, "tp_size": 4, "lora": lora("attn_v")}, "2 KV heads to 4"),
        ({"model": {"head_size": 64}, "lora": ALL_SEVEN}, "At risk: attn_dense (o_proj), because"),
        ({"version": "1.0.0", "tp_size": 2, "lora": ALL_SEVEN}, "At risk: mlp_4h_to_h (down_proj)"),
        ({"version": OLD, "lora": lora("attn_v")}, "attn_v (v_proj)"),
        ({"version": OLD, "tp_size": 2, "flags": "--lora_target_modules attn_qkv"}, "fused"),
    ],
)
def test_what_may_fail_gets_a_warning(options, words):
    (warning,) = plan(**options).warnings
    assert words in warning


def test_0_16_names_the_lora_modules_at_risk_and_the_ways_out():
    (warning,) = plan(version=OLD, tp_size=2, lora=ALL_SEVEN).warnings
    named = {module for module in ALL_SEVEN.modules if f"{module} (" in warning}
    assert named == {"attn_k", "attn_v", "mlp_4h_to_h"}
    assert "version 1.2" in warning
    assert "merge: true" in warning
    (warning,) = plan(version=OLD, tp_size=2, lora=ALL_SEVEN, model={"num_kv_heads": 24}).warnings
    assert "attn_k" not in warning


def test_estimates_follow_the_model_and_its_layout():
    def needs(**fields):
        request = EngineRequest(model=LLAMA_3B, dtype="float16", **fields)
        return estimate(request, toolchain(NEW).plan(request))

    whole, split, small = needs(), needs(tp_size=4), needs(quantization="int4_weight_only")
    assert whole["download"].disk_bytes == pytest.approx(6.43e9, rel=0.01)  # the Hub's files
    assert whole["build"].disk_bytes == pytest.approx(6.43e9, rel=0.01)
    assert small["build"].disk_bytes < 2.2 * GIB
    assert split["build"].memory_bytes < whole["build"].memory_bytes
    assert {name: s.gpus for name, s in split.items() if s.gpus} == {"build": 1, "validate": 4}
    assert (small["convert"].gpus, whole["convert"].gpus) == (1, 0)


def test_the_kv_cache_takes_its_share_of_what_the_weights_leave():
    request = EngineRequest(model=LLAMA_3B, dtype="float16", flags="--max_seq_len 4096")
    engine = request, toolchain(NEW).plan(request)
    memory = gpu_memory([engine], GPUS["A100-40GB"], 0.9)
    free = 40 * GIB - memory.weights_bytes - memory.working_bytes
    token_bytes = 2 * 28 * 8 * 128 * 2  # keys and values, layers, KV heads, head size, float16
    assert memory.sequences == 0.9 * free // (4096 * token_bytes) == 64
    assert gpu_memory([engine, engine], GPUS["A100-40GB"], 0.9).sequences < 50


@pytest.mark.parametrize("module", ["mlp_gate", "mlp_h_to_4h"])
def test_the_fused_mlp_gets_both_of_its_modules(module):
    assert plan(lora=lora(module)).flags["lora_target_modules"] == ["mlp_gate", "mlp_h_to_4h"]
