"""What each version can do with each architecture, and the windows that runtimes are given."""

import json
from pathlib import Path

import pytest

from enginesmith.engine.info import read_engine
from enginesmith.errors import InputError, StageError
from enginesmith.serving.backend import backend_parameters
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains.flags.table import OLDEST
from enginesmith.toolchains.interface import ConvertJob, EngineRequest
from enginesmith.toolchains.trtllm.architectures import ARCHITECTURES
from enginesmith.toolchains.trtllm.conversion import _finish_checkpoint
from enginesmith.toolchains.trtllm.staging import stage_model
from tests.trtllm.support import LLAMA_3B, NEW, OLD, lora, plan

INT8_CACHE = {"quantization": {"method": "int8_weight_only", "kv_cache": "int8"}}
ADAPTERS = {"lora": lora("attn_q")}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LINEAR = {"model": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}


def plan_for(name, version, model=None, **options):
    architecture = name if "For" in name or "Head" in name else f"{name}ForCausalLM"
    changes = {"architecture": architecture, "family": None, "rope_scaling": None}
    return plan("--max_seq_len 4096", version, model=changes | (model or {}), **options)


def yarn(**settings):
    return {"model": {"rope_scaling": YARN | settings, "max_positions": 2048}}


@pytest.mark.parametrize(
    ("name", "version", "options", "words"),
    [
        *((name, OLD, {}, "has no converter") for name in ("OPT", "Bloom", "GPTNeoX", "MPT")),
        ("Olmo", NEW, {}, "no text-generation engine from OlmoForCausalLM.*Llama, Mistral"),
        ("Qwen2_5_VLForConditionalGeneration", NEW, {}, "no text-generation engine"),
        ("Granite", OLD, {}, "Use version 0.20 or later"),
        ("Gemma3", "0.18.2", {}, "Use version 0.19 or later"),
        ("Qwen3Moe", "0.21.0", {}, "Use version 1.0 or later"),
        *((name, NEW, INT8_CACHE, "Remove kv_cache") for name in ("Phi", "Falcon", "Gemma2")),
        ("Phi3", OLD, {"tp_size": 2}, "at tp_size 2. Use version 1.1 or later, or set tp_size"),
        ("Phi3", NEW, {"quantization": "int4_weight_only"}, "with int4_weight_only"),
        ("Phi", NEW, {"pp_size": 2}, "at pp_size 2"),
        *((name, OLD, ADAPTERS, "with adapters") for name in ("Gemma2", "Phi", "Cohere")),
        ("Gemma2", OLD, ADAPTERS | {"pp_size": 2}, "(?s)at pp_size 2.*with adapters"),
        ("Mixtral", OLD, {"quantization": "int4_awq"}, "with int4_awq"),
        ("Gemma3", "1.0.0", LINEAR, "with linear RoPE scaling"),
        ("Qwen2", OLD, yarn(), "with yarn RoPE scaling. Use version 0.20"),
        ("Qwen2", NEW, yarn(attention_factor=1.5), "sets attention_factor"),
        ("Qwen2", NEW, yarn(truncate=False), "sets truncate"),
        ("Qwen2", NEW, yarn(mscale=0.7), "sets mscale or mscale_all_dim alone"),
    ],
)
def test_what_a_version_cannot_build_is_refused(name, version, options, words):
    with pytest.raises(InputError, match=words):
        plan_for(name, version, **options)


@pytest.mark.parametrize(
    ("name", "version", "options", "is_doubted"),
    [
        ("Phi3", NEW, {"tp_size": 2}, False),
        ("Phi3", "1.0.0", {"tp_size": 2}, True),
        ("Phi3", OLD, {"tp_size": 2, "quantization": "int4_awq"}, False),
        ("Gemma2", NEW, ADAPTERS, False),
        ("Granite", "0.17.0", {}, True),
        ("GPT2LMHeadModel", OLD, INT8_CACHE, False),
        ("Qwen2", "0.20.0", yarn(), False),
        ("Qwen2", NEW, yarn(mscale=0.7, mscale_all_dim=0.7), False),
    ],
)
def test_what_the_source_leaves_open_is_a_warning(name, version, options, is_doubted):
    warnings = plan_for(name, version, **options).warnings
    assert any("may not build" in warning for warning in warnings) == is_doubted


@pytest.mark.parametrize("stated", [2048, 8192])
def test_yarn_lengthens_the_context_once(stated):
    assert plan(model={"rope_scaling": YARN, "max_positions": stated}).limits.max_seq_len == 8192


@pytest.mark.parametrize(("window", "is_named"), [(512, True), (4096, False)])
def test_windows_that_differ_between_layers_are_named(window, is_named):
    warnings = plan_for("Gemma2", NEW, {"layer_windows": (window, None) * 14}).warnings
    assert any("14 of 28 layers have an attention window" in w for w in warnings) == is_named


@pytest.mark.parametrize(
    ("keys", "pattern", "crossed"),
    [
        ({}, None, []),
        ({"sliding_window": 64}, "64", [64]),
        ({"sliding_window": 4096}, None, []),
        ({"layer_windows": [64, None] * 4}, "64,256", [64]),
        ({"layer_windows": [None] * 6 + [64] * 2}, "256,256,256,256,256,256,64,64", [64]),
        ({"sliding_window": 32, "_sliding_window_pattern": 3}, "32,32,256", [32]),  # Gemma 3
        ({"sliding_window": 32, "sliding_window_pattern": 3}, "32,32,256", [32]),
    ],
)
def test_triton_is_given_each_layers_window(keys, pattern, crossed, tmp_path):
    model = {"dtype": "float16", "vocab_size": 8, "num_hidden_layers": 8, **keys}
    limits = {"max_batch_size": 1, "max_input_len": 8, "max_seq_len": 256, "max_num_tokens": 256}
    model["mapping"] = {"tp_size": 1, "pp_size": 1}
    config = {"version": NEW, "pretrained_config": model, "build_config": limits}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = read_engine(tmp_path)
    parameters = backend_parameters(engine, ServingSettings(), 0, with_draft=False)
    assert (parameters.get("max_attention_window_size"), engine.windows) == (pattern, crossed)


def finish(folder, changes, source=None, **written):
    """Returns a checkpoint's config, after the converter wrote `written` for such a model."""
    model = LLAMA_3B.model_copy(update={"family": None, "rope_scaling": None} | changes)
    (folder / "rank0.safetensors").write_text("weights")
    (folder / "config.json").write_text(json.dumps({"dtype": "float16", **written}))
    job = ConvertJob(EngineRequest(model=model, dtype="float16"), folder, (), folder, folder)
    _finish_checkpoint(job, source or {}, None)
    return json.loads((folder / "config.json").read_text())


def test_a_checkpoint_gets_what_the_converter_leaves_out(tmp_path):
    assert finish(tmp_path, {"layer_windows": (8, None)})["layer_windows"] == [8, None]
    lengthened = finish(tmp_path, yarn()["model"], rotary_scaling=YARN)
    assert lengthened["max_position_embeddings"] == 8192
    experts = {"architecture": "Qwen3MoeForCausalLM"}
    config = finish(tmp_path, experts, {"norm_topk_prob": True}, moe={"normalization_mode": 0})
    assert config["moe"]["normalization_mode"] == 1


def test_rope_scaling_that_the_converter_dropped_is_noticed(tmp_path):
    with pytest.raises(StageError, match=r"wrote rope_scaling factor None, not 8\.0"):
        finish(tmp_path, LINEAR["model"], rotary_scaling=None)


def test_gemma_3s_layer_types_are_staged_as_a_period(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    (tmp_path / "config.json").write_text(json.dumps({"layer_types": kinds}))
    model = LLAMA_3B.model_copy(update={"family": None, "architecture": "Gemma3ForCausalLM"})
    stage_model(tmp_path, tmp_path / "staged", model)
    assert json.loads((tmp_path / "staged/config.json").read_text())["sliding_window_pattern"] == 3


def describe(support):
    if support.since == OLDEST:
        return "yes"
    if support.since:
        return "{}.{}".format(*support.since) + ("*" if support.perhaps_since else "")
    if support.perhaps_since:
        return "?" if support.perhaps_since == OLDEST else "{}.{}?".format(*support.perhaps_since)
    return "no"


def table_row(name):
    cells = [describe(value) for key, value in vars(ARCHITECTURES[name]).items() if key != "yarn"]
    return f"| `{name}` | {' | '.join(cells)} |"


def test_the_manual_shows_the_table():
    page = (Path(__file__).parents[2] / "docs" / "model-support.md").read_text().splitlines()
    assert [line for line in page if line.startswith("| `")] == [*map(table_row, ARCHITECTURES)]
