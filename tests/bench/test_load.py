"""The load generator, against a server whose delays are known."""

import time

import pytest

from enginesmith.bench.dataset import make_dataset
from enginesmith.bench.load import Served, measure_levels
from enginesmith.bench.settings import BenchSettings
from enginesmith.engine.info import Limits
from enginesmith.errors import StageError
from tests.support.paced import PacedServer

pytestmark = pytest.mark.integration

LIMITS = Limits(max_batch_size=8, max_input_len=64, max_seq_len=128, max_num_tokens=512)


def measure(server, folder, task_ids=0, seconds=120, failure=None, **keys):
    settings = BenchSettings(**{"requests": 4, "rounds": 1, "output_mean": 4, **keys})
    samples = make_dataset(settings, LIMITS, 1000, task_ids, settings.prompts)
    with server.running():
        served = Served(server.url, "base", ["tone", "sql"], 1000, lambda: failure)
        return measure_levels(served, samples, settings, folder, time.monotonic() + seconds)


def test_it_finds_the_servers_delays_and_holds_the_concurrency(tmp_path):
    server = PacedServer(first_seconds=0.6, token_seconds=0.1)
    lengths = {"output_mean": 9, "output_stdev": 0}
    [level] = measure(server, tmp_path, task_ids=2, concurrency=3, requests=6, **lengths)

    assert server.most_in_flight == 3
    assert 600 <= level.ttft_ms.p50 < 750
    assert level.tpot_ms.p50 == pytest.approx(100, rel=0.1)
    assert level.tokens_per_second == pytest.approx(3 * 9 / 1.4, rel=0.2)
    assert (level.requests, level.output_tokens, len(server.bodies)) == (6, 54, 3 + 6)
    assert {body["model"] for body in server.bodies} == {"tone", "sql"}
    assert len({tuple(body["prompt"]) for body in server.bodies}) == len(server.bodies)


def test_arrivals_do_not_wait_for_answers_and_given_prompts_are_sent(tmp_path):
    server, prompts = PacedServer(first_seconds=1, token_seconds=0), [[1, 2], [3]]
    [level] = measure(server, tmp_path, request_rate=50, prompts=prompts)

    assert server.most_in_flight == 4
    assert sorted(body["prompt"] for body in server.bodies[1:]) == [[1, 2], [1, 2], [3], [3]]
    assert (level.label, level.input_tokens) == ("50 requests/s", 6)


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("refuses", {}, "status 400.*no room"),
        ("stops early", {"output_stdev": 0}, "got 3 tokens, not 4"),
        ("breaks off", {}, "the engine died"),
        (None, {"seconds": 0}, "timed out"),
        (None, {"failure": "Triton was killed."}, "Triton was killed"),
    ],
)
def test_a_request_that_fails_fails_the_run(tmp_path, fault, options, message):
    with pytest.raises(StageError, match=f"warm-up, at concurrency 1.*{message}"):
        measure(PacedServer(0, 0, fault), tmp_path, **options)
