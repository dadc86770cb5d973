"""What planning makes of an engine together with the runtimes that the recipe names."""

import pytest

from enginesmith.errors import InputError
from enginesmith.gate.settings import longest_prompt
from enginesmith.pipeline.chain import keys_of
from tests.support.models import write_model
from tests.support.pipeline import planned
from tests.trtllm.support import trtllm_recipe

SHORT_PASSES = "--max_seq_len 200 --max_input_len 150 --max_num_tokens 64"


@pytest.fixture
def job(tiny_model, tmp_path):
    def plan(model=tiny_model, **keys):
        with planned(trtllm_recipe(tmp_path, model, **keys)) as job:
            return job

    return plan


def test_a_prompt_is_held_to_the_runtimes_that_were_named(job):
    def with_runtime(name):
        validate = {"runtimes": [name], "prompts": [[1] * 40]}
        return job(build="--max_seq_len 96 --max_input_len 32", validate=validate)

    assert with_runtime("cpp").plan.runtimes == ("cpp",)
    with pytest.raises(InputError, match="at most 32"):
        with_runtime("python")


def test_triton_takes_long_prompts_only_in_chunks_and_is_then_validated_on_them(job):
    with pytest.raises(InputError, match=r"serving\.chunked_context"):
        job(build=SHORT_PASSES, runtimes=["triton"])
    chunked = job(build=SHORT_PASSES, runtimes=["triton"], serving={"chunked_context": True})
    (triton,) = chunked.plan.load_runtimes()
    assert longest_prompt(triton.limits(chunked.plan.model.expected_engine)) == 199


def test_only_the_python_runner_gets_its_warning(job, tiny_adapters):
    def warned(*runtimes):
        warnings = job(adapters=tiny_adapters, runtimes=runtimes).plan.warnings
        return any("ModelRunner" in warning for warning in warnings)

    assert (warned("python", "cpp"), warned("cpp")) == (True, False)


def test_the_pytorch_backend_cannot_show_a_merged_adapter(job, tiny_adapters):
    merged = {"tone": {"source": str(tiny_adapters["tone"]), "merge": True}}
    with pytest.raises(InputError, match="Remove pytorch"):
        job(adapters=merged, runtimes=["cpp", "pytorch"])


def test_settings_that_a_method_ignores_stay_out_of_the_key(job, tmp_path):
    wide = write_model(tmp_path / "wide", hidden_size=256, intermediate_size=256)

    def key(method, **settings):
        return keys_of(job(wide, quantization={"method": method, **settings}).plan)["checkpoint"]

    assert key("int8_weight_only") == key("int8_weight_only", group_size=64, calibration=["a"])
    assert len({key("int4_awq"), key("int4_awq", group_size=64)}) == 2


def test_the_default_runtimes_are_those_that_can_pass(job, tiny_adapters):
    split = job(adapters=tiny_adapters, validate={}).plan
    assert split.runtimes == ("cpp",)
    assert "python is left out of the default runtimes" in " ".join(split.warnings)
    assert job(adapters=tiny_adapters, validate={}, tp_size=1).plan.runtimes == ("python", "cpp")
    named = job(adapters=tiny_adapters, runtimes=["python", "cpp"]).plan
    assert named.runtimes == ("python", "cpp")
    assert "does not split an adapter" in " ".join(named.warnings)
