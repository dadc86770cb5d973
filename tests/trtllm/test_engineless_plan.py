"""Planning a release without an engine."""

import pytest

from enginesmith.errors import InputError
from enginesmith.fleet.placement import job_variables, pool_for
from enginesmith.pipeline.chain import keys_of, stages_of
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.preview import preview
from enginesmith.toolchains import load_toolchain
from enginesmith.toolchains.flags.table import EVERY_FLAG
from enginesmith.toolchains.interface import EngineRequest
from enginesmith.toolchains.settings import ToolchainSettings
from tests.support.pipeline import planned
from tests.trtllm import support
from tests.trtllm.support import LLAMA_3B, engineless_recipe


def plan(flags="", version="1.3.0", **fields):
    settings = ToolchainSettings(
        name="tensorrt_llm", version=version, gpu="A100-80GB", backend="pytorch"
    )
    return load_toolchain(settings).plan(
        EngineRequest(model=LLAMA_3B, dtype="float16", flags=flags, **fields)
    )


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "trtllm-build --checkpoint_dir a --output_dir b --max_batch_size 8 --max_seq_len 512",
        "--max_input_len 100 --max_output_len 28 --paged_kv_cache enable --context_fmha enable",
    ],
)
def test_it_has_the_limits_of_its_twin_with_an_engine(flags):
    assert plan(flags).limits == support.plan(flags).limits


def test_every_flag_is_translated_or_refused_by_name():
    taken = set()
    for name, flag in EVERY_FLAG.items():
        usable = [option for option in flag.options if option not in ("disable", "paged")]
        value = {"number": 32, "switch": True, "choices": usable[:1]}.get(flag.kind) or usable[-1]
        try:
            plan({name: "auto" if name == "lora_plugin" else value}, lora=support.lora("attn_qkv"))
        except InputError as error:
            assert name in str(error)  # noqa: PT017
        else:
            taken.add(name)
    sizes = {"max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens", "tokens_per_block"}
    lora = {"lora_plugin", "lora_target_modules", "max_lora_rank"}
    always = {"context_fmha", "remove_input_padding", "use_paged_context_fmha"}
    assert taken == sizes | lora | always | {"gpus_per_node"}


@pytest.mark.parametrize("version", ["1.1.0", "0.21.0", None])
def test_it_needs_version_1_2(version):
    with pytest.raises(InputError, match=r"`version` from 1\.2 on"):
        plan(version=version)


@pytest.mark.parametrize("version", ["1.3.0", "1.3.0rc3", "2.0"])
def test_an_engine_on_1_3_is_refused_with_the_way_out(version):
    with pytest.raises(InputError, match="Add `backend: pytorch`"):
        support.toolchain(version)


def test_torch_has_no_backends():
    with pytest.raises(ValueError, match="only tensorrt_llm has backends"):
        ToolchainSettings(backend="pytorch")


def test_plan_skips_the_engine_and_warns_of_the_weights(tiny_model, tiny_adapters, tmp_path):
    serving = {"kv_cache_fraction": 0.5, "chunked_context": True, "kv_cache_max_tokens": 4096}
    build = "--max_batch_size 4 --max_seq_len 96 --max_num_tokens 64 --max_lora_rank 16"
    recipe = engineless_recipe(tmp_path, tiny_model, tiny_adapters, build=build, serving=serving)
    with planned(recipe) as context:
        shown = preview(context)
        steps = {stage.label: stage.step for stage in stages_of(context.plan)}
    assert [label for label, step in steps.items() if step != "prepare"] == ["run openai", "judge"]
    assert [shown["stages"][s] for s in ("convert", "build", "package")] == [
        "skipped",
        "skipped",
        "run",
    ]
    assert any("original weights" in warning for warning in shown["warnings"])
    config = shown["serve_config"]
    assert (config["tensor_parallel_size"], config["max_num_tokens"], config["max_input_len"]) == (
        2,
        64,
        95,
    )
    assert config["enable_chunked_prefill"]
    assert config["kv_cache_config"].items() >= {
        ("free_gpu_memory_fraction", 0.5),
        ("max_tokens", 4096),
    }
    assert config["lora_config"]["max_lora_rank"] == 16


def test_a_fleet_sends_only_validation_to_a_gpu(tiny_model, tmp_path):
    with planned(engineless_recipe(tmp_path, tiny_model)) as context:
        sent = Plan.model_validate_json(context.plan.model_dump_json())
    assert keys_of(sent) == keys_of(context.plan)
    assert load_toolchain(sent.toolchain).target == context.plan.target
    assert (job_variables(sent, "prepare")["gpus"], pool_for(sent, "prepare")) == (0, "cpu")
    assert (job_variables(sent, "validate")["gpus"], pool_for(sent, "validate")) == (2, "a100")


def test_twins_share_no_key_but_those_of_their_source(tiny_model, tmp_path):
    def keys(backend):
        toolchain = {"name": "tensorrt_llm", "version": "1.2.1", "gpu": "A100-80GB"} | backend
        same = {"toolchain": toolchain, "validate": {"runtimes": ["openai"]}}
        with planned(engineless_recipe(tmp_path, tiny_model, **same)) as context:
            return keys_of(context.plan)

    engine, twin = keys({}), keys({"backend": "pytorch"})
    assert keys({"backend": "tensorrt"}) == engine
    assert {name for name in engine if engine[name] != twin[name]} == {"engine", "release"}


def test_all_that_needs_an_engine_is_refused_at_once(tiny_model, tiny_adapters, tmp_path):
    recipe = engineless_recipe(
        tmp_path,
        tiny_model,
        {"support": {"source": str(tiny_adapters["support"]), "merge": True}},
        build="--gemm_plugin auto --max_beam_width 2",
        quantization="int8_weight_only",
        draft=str(tiny_model),
        serving={"python_instances": 2},
        validate={"runtimes": ["cpp", "openai"]},
    )
    with pytest.raises(InputError) as refusal, planned(recipe):
        pass
    named = (
        "gemm_plugin",
        "max_beam_width 2",
        "quantization:",
        "draft:",
        "`merge: true`",
        "python_instances",
        "no runtime 'cpp'",
    )
    assert [words for words in named if words not in str(refusal.value)] == []
