"""Triton's own parameter names in a recipe."""

import pytest
from pydantic import ValidationError

from enginesmith.errors import InputError
from enginesmith.serving.parameters import LEFT_OUT, TRANSLATED, TritonParameters
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains.settings import ToolchainSettings
from tests.serving.test_repository import CONTRACT, configs_of
from tests.serving.test_settings import check
from tests.support.serving import described_bundle, parameters

SCRIPT = """
export DECOUPLED="False"
python3 tools/fill_template.py -i repo/preprocessing/config.pbtxt \\
    tokenizer_dir:${HF},triton_max_batch_size:64,preprocessing_instance_count:2
python3 tools/fill_template.py -i repo/tensorrt_llm/config.pbtxt \\
    "triton_max_batch_size:64,decoupled_mode:${DECOUPLED},max_attention_window_size:64,128,\\
    engine_dir:s3://a/b,enable_kv_cache_reuse:,kv_cache_free_gpu_mem_fraction:0.5"
# cuda_graph_mode:true
python3 tools/fill_template.py -i repo/tensorrt_llm_bls/config.pbtxt bls_instance_count:1
"""


def test_a_pasted_script_means_what_the_recipes_names_do():
    pasted = ServingSettings.model_validate(SCRIPT)
    ours = ServingSettings(
        python_instances=2,
        streaming=False,
        kv_cache_fraction=0.5,
        max_attention_window_size=[64, 128],
    )
    assert pasted.identity() == ours.identity()
    assert {note.split()[1] for note in pasted.notes} == {
        "tokenizer_dir",
        "triton_max_batch_size",
        "engine_dir",
        "preprocessing_instance_count",
        "bls_instance_count",
        "decoupled_mode",
        "kv_cache_free_gpu_mem_fraction",
    }
    assert ServingSettings.model_validate(pasted.model_dump(mode="json")) == pasted


def test_every_parameter_of_the_backend_has_an_answer():
    theirs = {
        row["name"]
        for row in CONTRACT
        if (row["model"], row["kind"]) == ("tensorrt_llm", "parameter")
    }
    assert theirs <= {*ServingSettings.model_fields, *TRANSLATED, *LEFT_OUT}
    in_the_config = {"batching_strategy", "max_queue_delay_microseconds", "max_queue_size"}
    assert set(TritonParameters.model_fields) - in_the_config <= theirs


def test_two_names_of_one_setting_must_agree():
    with pytest.raises(ValidationError, match="decoupled_mode is Triton's name for streaming"):
        ServingSettings(streaming=True, decoupled_mode=False)


def test_the_settings_reach_the_config(tmp_path):
    config = configs_of(
        described_bundle(tmp_path, "0.16.0"),
        batching_strategy="V1",
        max_queue_delay_microseconds=500,
        max_queue_size=9,
        max_attention_window_size=2560,
        max_tokens_in_paged_kv_cache=4000,
        cuda_graph_mode=True,
    )["tensorrt_llm"]
    assert config.dynamic_batching.max_queue_delay_microseconds == 500
    assert config.dynamic_batching.default_queue_policy.max_queue_size == 9
    expected = {
        "gpt_model_type": "v1",
        "max_attention_window_size": "2560",
        "max_tokens_in_paged_kv_cache": "4000",
        "cuda_graph_mode": "true",
    }
    assert expected.items() <= parameters(config).items()


def test_a_window_that_changes_answers_is_warned_of():
    assert check({"max_attention_window_size": 128}) == []
    (warning,) = check({"max_attention_window_size": 64, "kv_cache_max_tokens": 64})
    assert "attend to 64 tokens where the model attends to 128" in warning


def test_static_batching_is_taken_only_where_it_works():
    static = {"batching_strategy": "v1", "streaming": False}
    assert check(static, {"kv_cache_type": "continuous"}) == []
    with pytest.raises(InputError, match="does not work with streaming"):
        check({"batching_strategy": "v1"})
    newest = ToolchainSettings(name="tensorrt_llm", version="1.2.1", gpu="L4")
    with pytest.raises(InputError, match="has no v1"):
        check(static, toolchain=newest)
