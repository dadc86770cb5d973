"""Trains an adapter, builds and publishes a release, fetches it, and asks it a question."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from enginesmith import serving
from enginesmith.engine.runtime import Bundle, Request
from enginesmith.model.tokens import load_tokens

FOLDER = Path(".demo")
RECIPE = Path("demo/recipe.yaml")
RELEASE = FOLDER / "release"
QUESTION = "What is the capital of France?"
ADAPTERS = (None, "pirate")
NEW_TOKENS = 32


def run(module: str, *arguments: str | Path) -> None:
    shown = "enginesmith" if module == "enginesmith" else f"python -m {module}"
    print(f"\n$ {shown} {shlex.join(map(str, arguments))}", flush=True)
    if status := subprocess.run([sys.executable, "-m", module, *arguments]).returncode:
        raise SystemExit(status)


def without_triton() -> Path:
    recipe = FOLDER / "recipe.yaml"
    recipe.write_text(RECIPE.read_text().replace(", triton]", "]"))
    return recipe


def ask_triton(prompt: str) -> Iterator[str]:
    from enginesmith.serving.server import serve

    with serve(RELEASE, log=FOLDER / "triton.log") as server:
        for adapter in ADAPTERS:
            fields: dict[str, Any] = {"adapter": adapter} if adapter else {}
            yield server.generate(text_input=prompt, max_tokens=NEW_TOKENS, **fields)["text_output"]


def ask_engine(prompt: str) -> Iterator[str]:
    from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime

    bundle = Bundle(RELEASE)
    tokens = load_tokens(bundle.tokenizer_dir)
    requests = [
        Request(
            id=str(adapter),
            prompt_ids=tokens.tokenizer.encode(prompt),
            max_new_tokens=NEW_TOKENS,
            end_ids=tokens.end_ids,
            adapter=adapter,
        )
        for adapter in ADAPTERS
    ]
    recording = EmbeddedRuntime("cpp", compiled=True).run(bundle, [requests], FOLDER, 600)
    if recording.failure:
        raise SystemExit(recording.failure)
    for answer in recording.answers:
        yield tokens.tokenizer.decode(answer.output_ids)


def main() -> None:
    start = time.monotonic()
    os.environ.update(ENGINESMITH_HOME=str(FOLDER / "home"), OMP_WAIT_POLICY="PASSIVE")
    for name in ("ENGINESMITH_STORE", "PREFECT_API_URL"):
        os.environ.pop(name, None)

    run("demo.train_adapter", FOLDER / "pirate")
    if reason := serving.why_unavailable():
        print(f"Going without Triton: {reason}")
    run("enginesmith", "build", without_triton() if reason else RECIPE)
    run("enginesmith", "fetch", "smollm2-demo", RELEASE)

    print(f"\nAsking the fetched release{'' if reason else ', through Triton'}: {QUESTION}")
    prompt = load_tokens(RELEASE / "tokenizer").tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, tokenize=False
    )
    answers = ask_engine(prompt) if reason else ask_triton(prompt)
    for adapter, answer in zip(ADAPTERS, answers, strict=True):
        print(f"  {adapter or 'base'}: {answer.strip()}")
    print(f"\nDone in {time.monotonic() - start:.0f} s. Open {RELEASE / 'report.html'}")


if __name__ == "__main__":
    main()
