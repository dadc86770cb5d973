"""The changes to a recipe that are worth a build, the most promising first.

For TensorRT-LLM they follow upstream's performance tuning guide and `trtllm-bench build`. We have
not measured them ourselves. None lowers the precision of weights or takes other GPUs.
"""

import math
from statistics import fmean
from typing import Any

from enginesmith.bench.dataset import workload
from enginesmith.bench.settings import BenchSettings
from enginesmith.gpus import find_gpu
from enginesmith.pipeline.plan import Plan
from enginesmith.recipe.variants import lay_over
from enginesmith.toolchains.estimates import gpu_memory
from enginesmith.toolchains.flags import read_flags

Keys = dict[str, Any]
"""Recipe keys, to be laid over a recipe as a variant's are."""

DEFAULT_CONCURRENCY = [1, 8]

_CHARACTERS_PER_TOKEN = 4
_DEFAULT_NUM_TOKENS = 8192
# trtllm-bench's rounding: from each size on, up to a multiple of the step.
_BATCH_STEPS = {0: 32, 256: 128, 1024: 256}
_TOKEN_STEPS = {0: 256, 4096: 512, 8192: 1024}


def pinned_workload(plan: Plan) -> Keys:
    """Return the `benchmark` keys that give every candidate the requests that this plan gets."""
    settings = plan.recipe.benchmark or BenchSettings()
    lengths = workload(settings, plan.model.engine.limits)
    pins: Keys = {"output_mean": lengths.output_mean}
    pins |= {} if settings.prompts else {"input_mean": lengths.input_mean}
    pins |= {} if settings.under_load else {"concurrency": DEFAULT_CONCURRENCY}
    return {"benchmark": pins}


def propose(plan: Plan) -> dict[str, Keys]:
    """Return the candidates for a plan that has a benchmark, by name."""
    if plan.target.toolchain == "torch":
        return _for_torch(plan)
    peak, roomy = _sized(plan, _peak_batch(plan)), _sized_by_memory(plan)
    half = _sized(plan, max(1, _peak_batch(plan) // 2))
    if not plan.target.has_engine:  # the other flags are the engine builder's
        return {"batch": peak, "memory-batch": roomy, "half-batch": half}
    flags = {"gemm_plugin": "auto", "use_paged_context_fmha": "enable"}
    flags |= {"reduce_fusion": "enable"} if plan.recipe.tp_size > 1 else {}
    profiles = {"build": flags | {"multiple_profiles": "enable"}}
    return {
        "flags-batch": lay_over(peak, profiles),
        "flags": profiles,
        "flags-memory-batch": lay_over(roomy, profiles),
        # With several profiles an answer depends on the load, which not everyone can accept.
        "one-profile-batch": lay_over(peak, {"build": flags}),
        "flags-half-batch": lay_over(half, profiles),
    }


def _for_torch(plan: Plan) -> dict[str, Keys]:
    peak = _sized(plan, _peak_batch(plan))
    found = {"batch": peak}
    if not plan.on_gpu:
        if plan.ranks > 1:  # ranks share the same cores, and wait for each other at every layer
            found["one-rank"] = peak = peak | {"tp_size": 1, "pp_size": 1}
        # A CPU computes in float32 anyway, and rounding to 16 bits is extra work.
        found["float32"] = peak | {"dtype": "float32"}
    found["half-batch"] = peak | _sized(plan, max(1, _peak_batch(plan) // 2))
    return found


def _peak_batch(plan: Plan) -> int:
    """The most requests that the benchmark has in flight. At a rate, that may be all of them."""
    settings = plan.recipe.benchmark
    assert settings is not None
    return max([*settings.concurrency, settings.requests if settings.request_rate else 1])


def _mean_lengths(plan: Plan) -> tuple[int, int]:
    settings = plan.recipe.benchmark
    assert settings is not None
    lengths = workload(settings, plan.model.engine.limits)
    if not settings.prompts:
        return lengths.input_mean, lengths.output_mean
    sizes = (
        len(p) / (_CHARACTERS_PER_TOKEN if isinstance(p, str) else 1) for p in settings.prompts
    )
    return math.ceil(fmean(sizes)), lengths.output_mean


def _sized(plan: Plan, batch: int) -> Keys:
    """A batch size, with enough tokens a step to read that many prompts at once."""
    limits, flags = plan.model.engine.limits, {"max_batch_size": batch}
    tokens = min(batch * _mean_lengths(plan)[0], _DEFAULT_NUM_TOKENS)
    if tokens > limits.max_num_tokens and "max_num_tokens" in read_flags(plan.recipe.build):
        flags |= {"max_num_tokens": tokens, "max_input_len": limits.max_input_len}
    return {"build": flags}


def _sized_by_memory(plan: Plan) -> Keys:
    """The sizes that `trtllm-bench build` derives from how many requests the KV cache holds."""
    limits, (prompt, answer) = plan.model.engine.limits, _mean_lengths(plan)
    engines = [(part.request, part.engine) for part in plan.parts]
    cache = gpu_memory(engines, find_gpu(plan.target.gpu), 0.95).kv_cache_tokens
    requests = min(cache / (prompt + answer), 4096) / plan.recipe.pp_size
    tokens = _rounded_up(min(requests * (1 + prompt / answer), 32768), _TOKEN_STEPS)
    # Fewer tokens a step would refuse prompts that the recipe's own engine takes.
    longest_prompt = min(limits.max_num_tokens, limits.max_seq_len)
    return {
        "build": {
            "max_batch_size": max(64, _rounded_up(requests, _BATCH_STEPS)),
            "max_num_tokens": max(2048, tokens, longest_prompt),
        }
    }


def _rounded_up(value: float, steps: dict[int, int]) -> int:
    step = steps[max(start for start in steps if start <= value)]
    return math.ceil(value / step) * step
