"""Figures under load, their noise, and what follows from them."""

from itertools import pairwise

import pytest
from pydantic import ValidationError

from enginesmith.bench import BenchResult, change, check_speed, lead
from enginesmith.bench.compare import comparison, comparison_text
from enginesmith.bench.dataset import check_benchmark, encode_prompts
from enginesmith.bench.load import arrivals
from enginesmith.bench.metrics import Timing, summarize
from enginesmith.bench.noise import margin_percent
from enginesmith.bench.settings import BenchSettings, LatencyLimits, Load
from enginesmith.engine.info import Limits
from enginesmith.errors import GateError, InputError

ENGINE = Limits(max_batch_size=8, max_input_len=64, max_seq_len=128, max_num_tokens=512)
LIMITS = LatencyLimits(ttft_ms=300, tpot_ms=40)
TEN_PERCENT = BenchSettings(max_slowdown_percent=10)


def level(*rates, concurrency=8, limits=None):
    """A level whose rounds make these tokens per second, each with a TTFT of 100 ms."""
    rounds = [[Timing(0, 0.1, 100 / rate, pieces=100, tokens=100)] for rate in rates]
    return summarize(Load(concurrency=concurrency), rounds, 10, limits)


def result(*levels, limits=None, dataset="ab"):
    figures = levels[0].model_dump(include=set(BenchResult.model_fields))
    fixed = {"tool": "t", "gpu": "A100-80GB", "task_ids": 0, "seconds": 1}
    return BenchResult(**fixed, **figures, dataset=dataset, levels=levels, limits=limits)


def test_the_figures_follow_the_fields_definitions():
    timings = [
        Timing(sent=0, first=0.1, last=0.3, pieces=11, tokens=11),
        Timing(sent=0, first=0.5, last=0.7, pieces=3, tokens=11),  # its first token is late
        Timing(sent=1, first=1.2, last=2.0, pieces=11, tokens=11),  # its other tokens are slow
        Timing(sent=1, first=1.1, last=1.1, pieces=1, tokens=1),
    ]
    found = summarize(Load(concurrency=2), [timings], 40, LIMITS)

    assert (found.ttft_ms.p50, found.ttft_ms.p90) == pytest.approx((150, 410))
    assert (found.tpot_ms.mean, found.tpot_ms.p50) == pytest.approx((40, 20))
    assert (found.tokens_per_second, found.requests_per_second, found.goodput) == (17, 2, 1)
    assert (found.meets_limits, found.noise_percent) == (False, None)


def test_noise_is_a_95_percent_interval():
    # The t intervals of a mean, and of a difference with equal variances, from tables.
    assert margin_percent(100, [98, 100, 102]) == pytest.approx(4.968, rel=0.01)
    assert margin_percent(100, [98, 100, 102], [108, 110, 112]) == pytest.approx(4.534, rel=0.01)
    assert margin_percent(100, [100, 100], [110, 110]) == 0


def test_only_a_change_beyond_the_noise_counts():
    steady, faster, erratic = level(98, 100, 102), level(108, 110, 112), level(80, 110, 140)
    assert str(change(steady, faster, "tokens_per_second")) == "+10.0% ± 4.5%"
    assert lead(result(faster), result(steady)).beyond_noise
    assert not lead(result(erratic), result(steady)).beyond_noise
    assert not lead(result(level(200)), result(steady)).beyond_noise


def test_a_level_that_misses_a_limit_blocks_and_is_never_the_best():
    levels = level(50, concurrency=1, limits=LIMITS), level(20, limits=LIMITS)
    measured = result(*levels, limits=LIMITS)
    assert measured.best_level.concurrency == 1
    with pytest.raises(GateError, match=r"concurrency 8, the p90 time per output token is 49\.5"):
        check_speed(measured, None, BenchSettings(limits=LIMITS))
    check_speed(result(levels[0], limits=LIMITS), None, BenchSettings(limits=LIMITS))


def test_a_limit_that_could_not_be_measured_is_not_met():
    whole = summarize(Load(concurrency=1), [[Timing(0, 0.1, 0.1, pieces=1, tokens=9)]], 1, LIMITS)
    assert (whole.tpot_ms, whole.meets_limits) == (None, False)


def test_a_slowdown_at_any_level_blocks_unless_it_is_noise(caplog):
    fast = level(298, 300, 302, concurrency=32)
    current = result(level(98, 100, 102), fast)
    with pytest.raises(GateError, match=r"concurrency 8.*20\.0% slower \(noise ± 4\.5%\)"):
        check_speed(result(level(78, 80, 82), fast), current, TEN_PERCENT)
    check_speed(result(level(50, 80, 110)), current, TEN_PERCENT)
    assert "within the noise" in caplog.text
    assert "only the old release was measured at concurrency 32" in caplog.text


def test_a_comparison_says_when_the_loads_differ():
    def text(new):
        return "\n".join(comparison_text(comparison(result(level(98, 100, 102)), new)))

    assert "throughput 100.0 -> 101.0 tokens/s, +1.0% ± 4.5%, within the noise" in text(
        result(level(99, 101, 103))
    )
    assert "concurrency 8 against concurrency 1" in text(result(level(9, concurrency=1)))
    assert "%" not in text(result(level(9), dataset="other"))
    assert "the limits differ" in text(result(level(99), limits=LIMITS))


def test_arrivals_are_irregular_at_the_stated_rate():
    times = arrivals(2000, rate=4, seed=0)
    gaps = [after - before for before, after in pairwise(times)]
    assert times[-1] == pytest.approx(500, rel=0.01)
    assert sum(gap < 0.25 for gap in gaps) / len(gaps) == pytest.approx(0.632, abs=0.03)  # 1 - 1/e


def test_keys_hold_only_what_decides_the_measurement():
    lengths = dict.fromkeys(["input_mean", "input_stdev", "output_mean", "output_stdev"])
    batches = {"requests": 32, **lengths, "task_ids": None, "seed": 0, "version": 1}
    assert BenchSettings(limits={}).identity() == batches
    key = BenchSettings(concurrency=[1, 8]).identity()
    assert BenchSettings(concurrency="8, 1, 8", runtime="openai").identity() == key
    for other in ({"rounds": 5}, {"limits": LIMITS}, {"prompts": ["a"]}, {"request_rate": 0.5}):
        assert BenchSettings(concurrency=[1, 8], **other).identity() != key


@pytest.mark.parametrize(
    "keys",
    [
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"request_rate": "inf"},
        {"limits": {"ttft": 300}},
        {"limits": {"tpot_ms": True}},
    ],
)
def test_values_that_mean_nothing_are_refused(keys):
    with pytest.raises(ValidationError):
        BenchSettings(**keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prompts": ["a"], "input_mean": 8}, "their own lengths"),
        ({"concurrency": 1, "task_ids": 8}, "one for each adapter, which makes 2"),
        ({"limits": LIMITS}, "streaming: false"),
        ({"request_rate": 0.01}, "take 9,600 s"),
    ],
)
def test_loads_that_cannot_be_measured_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        check_benchmark(BenchSettings(**keys), ENGINE, 2, streams=False)


@pytest.mark.parametrize(
    ("prompt", "message"), [("a", "no tokenizer"), ([1] * 65, "65 tokens"), ([100], "id 100")]
)
def test_prompts_that_do_not_fit_are_refused(prompt, message):
    with pytest.raises(InputError, match=f"prompt 2 .*{message}"):
        encode_prompts(BenchSettings(prompts=[[1], prompt]), None, 100, ENGINE)
