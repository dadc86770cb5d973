"""Which candidate wins, given what was measured."""

import pytest

from enginesmith.bench import BenchResult
from enginesmith.bench.result import Latency, Level, Round
from enginesmith.bench.settings import LatencyLimits
from enginesmith.machine import Target
from enginesmith.recipe import load_variants
from enginesmith.recipe.loading import read_recipe_file
from enginesmith.tuning import views
from enginesmith.tuning.result import Candidate, Tuning, choose
from enginesmith.tuning.winner import winning_recipe

A100 = Target(toolchain="tensorrt_llm", version="1.2.1", gpu="A100-80GB")


def measured(name, *goodputs, ttft_ms=100, gpus=1, dataset="same", **fields):
    """A candidate with one level, whose rounds had these goodputs, under a limit of 300 ms."""
    mean, times = sum(goodputs) / len(goodputs), Latency(mean=1, p50=1, p90=ttft_ms, p99=ttft_ms)
    shared = {"requests": 8, "input_tokens": 8, "output_tokens": 8, "latency_ms": times}
    shared |= {"tokens_per_second": mean * 10, "requests_per_second": mean}
    rounds = [Round(tokens_per_second=g * 10, goodput=g, ttft_ms=1, tpot_ms=1) for g in goodputs]
    level = Level(
        concurrency=8,
        noise_percent=1,
        goodput=mean,
        ttft_ms=times,
        tpot_ms=times,
        meets_limits=ttft_ms <= 300,
        rounds=rounds,
        **shared,
    )
    result = BenchResult(
        tool="openai",
        gpu=A100.gpu,
        dataset=dataset,
        task_ids=0,
        seconds=1,
        levels=[level],
        limits=LatencyLimits(ttft_ms=300),
        **shared,
    )
    return Candidate(name=name, gpus=gpus, benchmark=result, **fields)


START = measured("start", 10, 10.1, 9.9)


@pytest.mark.parametrize(
    ("other", "outcomes"),
    [
        (measured("clear lead", 15, 15.2, 14.8), ["behind", "best"]),
        (measured("large but noisy lead", 9, 15, 21), ["best", "within noise"]),
        (measured("steady but tiny lead", *[10.29] * 30), ["best", "within noise"]),
        (measured("slower", 5, 5.1, 4.9), ["best", "behind"]),
        (measured("fast but late", 30, 30, 30, ttft_ms=301), ["best", "misses limits"]),
        (measured("on twice the GPUs", 15, 15.2, 14.8, gpus=2), ["best", "behind"]),
        (measured("on other requests", 30, 30, 30, dataset="other"), ["best", "not comparable"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_only_a_clear_and_fair_lead_wins(other, outcomes):
    assert [each.outcome for each in choose([START, other])] == outcomes


def test_of_two_that_cannot_be_told_apart_the_earlier_wins():
    chosen = choose([START, measured("a", 20, 21, 19), measured("b", 21, 22, 20)])
    assert [each.outcome for each in chosen] == ["behind", "best", "within noise"]
    assert chosen[1].gain.percent == pytest.approx(100)


def test_a_start_that_misses_its_limits_loses_to_a_slower_one_that_meets_them():
    late = measured("start", 30, 30, 30, ttft_ms=900)
    assert [each.outcome for each in choose([late, measured("b", 5, 5, 5)])] == [
        "misses limits",
        "best",
    ]
    assert Tuning(name="llama", candidates=choose([late])).best is None


def test_the_page_plots_what_was_measured_and_keeps_text_as_text():
    wrong = Candidate(name="c", outcome="wrong", reason="It said <script>", gpu_seconds=3600)
    candidates = choose([START, measured("b", 15, 15.2, 14.8, gpu_seconds=7200), wrong])
    page = views.page(Tuning(name="llama", target=A100, candidates=candidates))
    assert page.count("<circle") == 4
    assert "GPU time spent: 3.0 h" in page
    assert "have not measured them" in page
    assert "<script>" not in page


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"variant": "b"}, {"a": (1, 2), "b": (2, 8)}),
        ({"of_variants": True}, {None: (2, 8)}),
    ],
)
def test_the_written_recipe_has_the_winners_keys_and_finds_its_files(tmp_path, fields, expected):
    for name in ("model", "tone", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "prompts.txt").write_text("Hello\n")
    (source := tmp_path / "llama.yaml").write_text(
        "name: llama\nmodel: model\nrevision: 0123\nbuild: {max_batch_size: 2}\n"
        "validate: {prompts_file: prompts.txt}\n"
        "variants: {a: , b: {tp_size: 2, adapters: {tone: ./tone}}}"
    )
    best = Candidate(name="b", outcome="best", keys={"build": {"max_batch_size": 8}})
    tuning = Tuning(name="llama", candidates=[best], **fields)
    written = tmp_path / "out" / "llama.yaml"
    written.write_text(winning_recipe(tuning, read_recipe_file(source), source, written.parent))
    recipes = load_variants(written)
    assert {r.variant_name: (r.tp_size, r.build["max_batch_size"]) for r in recipes} == expected
    kept = {"model", "revision", "adapters", "gate"}
    original = load_variants(source, "b")[0]
    assert recipes[-1].model_dump(include=kept) == original.model_dump(include=kept)
