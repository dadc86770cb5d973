"""What the OpenAI front adds to Triton's own time, for a 32-token answer of the demo's model.

python -m benchmarks.front [--rounds 30] [RELEASE]
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measure import hardware
from enginesmith.model.tokens import load_tokens
from enginesmith.serving.front.server import serve_front
from enginesmith.serving.front.triton import TritonBackend
from enginesmith.serving.repository import write_template
from enginesmith.serving.server import serve
from enginesmith.serving.settings import ServingSettings
from enginesmith.sources import local_copy
from tests.support.engines import build_bundle
from tests.support.environment import SAFE_ENVIRONMENT
from tests.support.serving import open_url

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
TOKENS = 32


def build_release(folder: Path) -> Path:
    bundle = build_bundle(folder, local_copy(MODEL, "model"), tp_size=3)
    write_template(bundle, ServingSettings(), bundle.triton_template_dir)
    return bundle.root


def timed(url: str, fields: dict, processes: list[psutil.Process]) -> tuple[float, float, str]:
    """Return a request's wall time, the CPU time of all processes, and the answer's text."""

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    cpu_before, started = cpu_seconds(), time.perf_counter()
    with open_url(url, fields) as response:
        lines = [line.removeprefix(b"data: ") for line in response]
    wall, cpu = time.perf_counter() - started, cpu_seconds() - cpu_before
    return wall, cpu, "".join(text_of(json.loads(line)) for line in lines if line.startswith(b"{"))


def text_of(reply: dict) -> str:
    if "choices" not in reply:
        return reply["text_output"]
    (choice,) = reply["choices"]
    return (choice.get("delta") or choice["message"])["content"]


def compare(release: Path, rounds: int) -> None:
    tokenizer = load_tokens(release / "tokenizer").tokenizer
    prompt = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    with serve(release) as server, serve_front(server.release, TritonBackend(server)) as front:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        own = {"text_input": prompt, "end_id": -1}
        chat = {"model": front.model, "messages": MESSAGES, "temperature": 0, "ignore_eos": True}
        print("| Answer | Triton | The front | Adds | Adds in CPU time |\n|---|---|---|---|---|")
        for label, route in (("whole", "generate"), ("streamed", "generate_stream")):
            common = {"max_tokens": TOKENS, "stream": label == "streamed"}
            requests = [
                (f"{server.url}/v2/models/ensemble/{route}", own | common),
                (f"{front.url}/chat/completions", chat | common),
            ]
            pairs = []
            for number in range(rounds + 1):
                order = 1 if number % 2 else -1  # so that a drifting machine treats both alike
                pair = [timed(*request, processes) for request in requests[::order]][::order]
                if pair[0][2] != pair[1][2]:
                    raise SystemExit(f"The answers differ: {pair[0][2]!r} and {pair[1][2]!r}")
                pairs.append(pair)
            del pairs[0]  # it warms up
            walls = [statistics.median(pair[side][0] for pair in pairs) for side in (0, 1)]
            added = [statistics.median(b[i] / a[i] - 1 for a, b in pairs) for i in (0, 1)]
            cells = [f"{wall * 1000:.0f} ms" for wall in walls] + [f"{a:+.1%}" for a in added]
            print(f"| {label} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, nargs="?", help="Default: build the demo's engine.")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    os.environ.update(SAFE_ENVIRONMENT, OMP_WAIT_POLICY="PASSIVE")
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.release or build_release(Path(folder)), arguments.rounds)


if __name__ == "__main__":
    main()
