from collections import Counter
from statistics import fmean, stdev

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginesmith.bench.dataset import check_benchmark, make_dataset
from enginesmith.bench.settings import BenchSettings
from enginesmith.engine.info import Limits
from enginesmith.errors import InputError

LIMITS = Limits(max_batch_size=8, max_input_len=400, max_seq_len=512, max_num_tokens=1024)


def test_lengths_are_normal_and_task_ids_even():
    asked = BenchSettings(requests=2000, input_mean=100, input_stdev=10, output_mean=40)
    samples = make_dataset(asked, LIMITS, 50, task_ids=8)

    prompts, outputs = [len(s.input_ids) for s in samples], [s.output_len for s in samples]
    assert (fmean(prompts), stdev(prompts)) == pytest.approx((100, 10), abs=0.7)
    assert (fmean(outputs), stdev(outputs)) == pytest.approx((40, 10), abs=0.7)
    assert fmean(abs(length - 100) <= 10 for length in prompts) == pytest.approx(0.706, abs=0.03)
    assert Counter(sample.task_id for sample in samples) == dict.fromkeys(range(8), 250)
    assert {id_ for sample in samples for id_ in sample.input_ids} == set(range(50))


def test_the_seed_decides_the_dataset():
    first, again, other = (make_dataset(BenchSettings(seed=s), LIMITS, 50, 0) for s in (1, 1, 2))
    assert first == again != other


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(2, 300), st.integers(1, 300), st.floats(0, 1e308))
def test_default_lengths_fit_any_engine(max_input_len, max_seq_len, max_num_tokens, spread):
    limits = Limits(
        max_batch_size=1,
        max_input_len=max_input_len,
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
    )
    asked = BenchSettings(input_stdev=spread, output_stdev=spread)
    check_benchmark(asked, limits, adapters=0)
    for sample in make_dataset(asked, limits, 50, 0):
        assert 1 <= len(sample.input_ids) <= min(max_input_len, max_num_tokens)
        assert 1 <= sample.output_len <= max_seq_len - len(sample.input_ids)


@pytest.mark.parametrize(
    ("asked", "adapters", "message"),
    [
        ({"input_mean": 401}, True, "prompts of 400"),
        ({"input_mean": 300, "output_mean": 213}, True, "512 in all"),
        ({"output_mean": 512}, True, "512 in all"),
        ({"task_ids": 8}, False, "no unmerged adapter"),
        ({"task_ids": 8, "requests": 7}, True, "cannot cover 8"),
    ],
)
def test_settings_that_cannot_run_are_refused(asked, adapters, message):
    with pytest.raises(InputError, match=message):
        check_benchmark(BenchSettings(**asked), LIMITS, adapters)
