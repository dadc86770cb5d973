"""Whether `bench` agrees with NVIDIA's AIPerf, when both load one server at the same time.

python -m benchmarks.aiperf AIPERF RELEASE [--only paced|release] [--requests 200]

AIPERF is the program, installed in an environment of its own. RELEASE is a fetched release.
"""

import argparse
import asyncio
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from enginesmith.bench.client import send_round
from enginesmith.bench.metrics import Timing, summarize
from enginesmith.bench.settings import LatencyLimits, Load
from enginesmith.processes import Child
from enginesmith.registry.manifest import read_fetched
from tests.support.environment import SAFE_ENVIRONMENT
from tests.support.paced import PacedServer
from tests.support.serving import open_url

CONCURRENCY, OUTPUT_TOKENS = 4, 16
LIMITS = LatencyLimits(ttft_ms=3000, tpot_ms=300)
THEIR_NAMES = {
    "ttft_ms": "time_to_first_token",
    "tpot_ms": "inter_token_latency",
    "latency_ms": "request_latency",
    "tokens_per_second": "output_token_throughput",
    "goodput": "goodput",
}

Server = tuple[str, Callable[[], object]]
"""A URL that ends in /v1, and something that changes when a request reaches it."""


@contextmanager
def paced(_release: Path, _folder: Path) -> Iterator[Server]:
    with PacedServer(first_seconds=0.3, token_seconds=0.04).running() as server:
        yield server.url, lambda: len(server.bodies)


@contextmanager
def served(release: Path, folder: Path) -> Iterator[Server]:
    ports = ["--openai-port", "0", "--http-port", "0"]
    command = [sys.executable, "-m", "enginesmith", "serve", release, *ports]
    with Child(command, folder / "serve.log") as child:
        root = wait_for(lambda: re.search(r"OpenAI +(\S+)/v1", child.tail()), child)[1]

        def tokens_read() -> list[bytes]:
            with open_url(f"{root}/metrics") as response:
                return re.findall(rb"enginesmith_prompt_tokens_total\{.*", response.read())

        yield f"{root}/v1", tokens_read


def wait_for(condition, child: Child):
    while not (value := condition()):
        if child.process.poll() is not None:
            sys.exit(child.tail())
        time.sleep(0.25)
    return value


def with_plain_answer(url: str, body: dict) -> dict:
    """Return the body with a prompt whose answer has text in its first and its last piece.

    AIPerf does not time a piece without text, and a token that is part of a character has none.
    """
    for number in range(100):
        asked = {**body, "prompt": f"Count-to-{number}"}
        with open_url(f"{url}/completions", asked) as response:
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        texts = [event["choices"][0]["text"] for event in events if event["choices"]]
        if texts[0] and texts[-1]:
            return asked
        print(f"Passed over an answer with {texts.count('')} empty pieces.", file=sys.stderr)
    sys.exit("No answer has text at both ends.")


def compare(aiperf: str, release: Path, server: Server, requests: int, folder: Path) -> None:
    (url, activity), model = server, read_fetched(release).name
    body = {"model": model, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    body = with_plain_answer(
        url, body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    options = f"""profile --model {model} --url {url.removesuffix("/v1")} --streaming
        --endpoint-type completions --concurrency {CONCURRENCY} --request-count {requests}
        --isl 8 --osl {OUTPUT_TOKENS} --num-dataset-entries 1 --use-server-token-count
        --extra-inputs ignore_eos:true temperature:0 prompt:{body["prompt"]}
        --no-gpu-telemetry --no-server-metrics --ui none --workers-max 1 --record-processors 1"""
    limits = f"time_to_first_token:{LIMITS.ttft_ms} inter_token_latency:{LIMITS.tpot_ms}"
    command = [aiperf, *options.split(), "--goodput", limits, "--artifact-dir", folder]
    command += ["--tokenizer", release.resolve() / "tokenizer"]
    before = activity()
    with Child(command, folder / "aiperf.log", cwd=folder) as child:
        wait_for(lambda: activity() != before, child)
        job = {"url": url, "bodies": [body] * requests, "concurrency": CONCURRENCY}
        timings = [Timing(**each) for each in asyncio.run(send_round(job))]
        if child.process.wait():
            sys.exit(child.tail())
    ours = summarize(Load(concurrency=CONCURRENCY), [timings], 0, LIMITS).model_dump()
    theirs = json.loads((folder / "profile_export_aiperf.json").read_text())
    for name, their_name in THEIR_NAMES.items():
        for statistic in ("p50", "p90", "p99") if name.endswith("_ms") else ("avg",):
            mine = ours[name] if statistic == "avg" else ours[name][statistic]
            other = theirs[their_name][statistic]
            print(f"| {name} {statistic} | {mine:.1f} | {other:.1f} | {mine / other - 1:+.1%} |")


def main() -> None:
    servers = {"paced": paced, "release": served}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("aiperf")
    parser.add_argument("release", type=Path)
    parser.add_argument("--only", choices=servers)
    parser.add_argument("--requests", type=int, default=200)
    arguments = parser.parse_args()
    os.environ.update(SAFE_ENVIRONMENT)
    for name in [arguments.only] if arguments.only else servers:
        print(f"\n| {name} | bench | AIPerf | Difference |\n|---|---|---|---|", flush=True)
        with (
            tempfile.TemporaryDirectory() as folder,
            servers[name](arguments.release, Path(folder)) as server,
        ):
            compare(arguments.aiperf, arguments.release, server, arguments.requests, Path(folder))


if __name__ == "__main__":
    main()
