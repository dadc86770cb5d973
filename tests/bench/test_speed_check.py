import pytest

from enginesmith.bench import BenchResult, check_speed
from enginesmith.bench.settings import BenchSettings
from enginesmith.errors import GateError

TEN_PERCENT = BenchSettings(max_slowdown_percent=10)


def result(tokens_per_second, **changes):
    counts = dict.fromkeys(["requests", "task_ids", "input_tokens", "output_tokens", "seconds"], 1)
    return BenchResult(
        **{"tool": "gptManagerBenchmark", "gpu": "A100-80GB", "dataset": "ab", **counts, **changes},
        tokens_per_second=tokens_per_second,
        requests_per_second=1,
        latency_ms=dict.fromkeys(["mean", "p50", "p90", "p99"], 1),
    )


def test_only_a_slowdown_past_the_limit_is_refused():
    check_speed(result(900), result(1000), TEN_PERCENT)
    check_speed(result(1), None, TEN_PERCENT)
    check_speed(result(1), result(1000), BenchSettings())
    with pytest.raises(GateError, match=r"899\.0 tokens/s.*10\.1% slower.*1,000\.0.*allows 10%"):
        check_speed(result(899), result(1000), TEN_PERCENT)


@pytest.mark.parametrize("field", ["gpu", "tool", "dataset"])
def test_unlike_measurements_are_not_compared(field, caplog):
    check_speed(result(1), result(1000, **{field: "other"}), TEN_PERCENT)
    assert f"another {field}" in caplog.text
