"""Trains an adapter, builds and publishes a release, fetches it, and chats with it."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from enginesmith import serving

FOLDER = Path(".demo")
RECIPE = Path("demo/recipe.yaml")
RELEASE = FOLDER / "release"
QUESTION = "What is the capital of France?"
NAME, ADAPTER = "smollm2-demo", "pirate"
NEW_TOKENS = 32


def command(module: str, *arguments: str | Path) -> list[str | Path]:
    """Show a command as a user would type it, and return it as this Python runs it."""
    shown = "enginesmith" if module == "enginesmith" else f"python -m {module}"
    print(f"\n$ {shown} {shlex.join(map(str, arguments))}", flush=True)
    return [sys.executable, "-m", module, *arguments]


def run(module: str, *arguments: str | Path) -> None:
    """Run a command, and end the demo if it fails."""
    if status := subprocess.run(command(module, *arguments)).returncode:
        raise SystemExit(status)


def without_triton() -> Path:
    """Write the recipe without the runtimes that need Triton."""
    recipe = FOLDER / "recipe.yaml"
    recipe.write_text(RECIPE.read_text().replace(", triton, openai]", "]"))
    return recipe


def chat_through_openai() -> None:
    """Serve the release, and stream each model's answer with OpenAI's own client."""
    import openai

    serve = command("enginesmith", "serve", RELEASE, "--openai-port", "0", "--http-port", "0")
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = (line.split()[1] for line in server.stdout or () if line.startswith("OpenAI"))
            if not (url := next(urls, None)):
                raise SystemExit(server.wait())
            no_proxy = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="none", http_client=no_proxy)
            print(f"\nAsking {url} with the openai client: {QUESTION}")
            for model in (NAME, ADAPTER):
                print(f"  {model}: ", end="")
                for chunk in client.chat.completions.create(
                    model=model,
                    messages=[{"role": "user", "content": QUESTION}],
                    max_tokens=NEW_TOKENS,
                    temperature=0,
                    stream=True,
                ):
                    print(chunk.choices[0].delta.content, end="", flush=True)
                print()
        finally:
            server.terminate()


def ask_engine() -> None:
    """Run the fetched engine directly, on a machine that cannot run Triton."""
    from enginesmith.engine.runtime import Bundle, Request
    from enginesmith.model.tokens import load_tokens
    from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime

    bundle = Bundle(RELEASE)
    tokens = load_tokens(bundle.tokenizer_dir)
    prompt = tokens.tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, tokenize=False
    )
    requests = [
        Request(
            id=adapter or NAME,
            prompt_ids=tokens.tokenizer.encode(prompt),
            max_new_tokens=NEW_TOKENS,
            end_ids=tokens.end_ids,
            adapter=adapter,
        )
        for adapter in (None, ADAPTER)
    ]
    print(f"\nAsking the fetched engine: {QUESTION}")
    recording = EmbeddedRuntime("cpp", compiled=True).run(bundle, [requests], FOLDER, 600)
    if recording.failure:
        raise SystemExit(recording.failure)
    for answer in recording.answers:
        print(f"  {answer.id}: {tokens.tokenizer.decode(answer.output_ids).strip()}")


def main() -> None:
    start = time.monotonic()
    os.environ.update(ENGINESMITH_HOME=str(FOLDER / "home"), OMP_WAIT_POLICY="PASSIVE")
    for name in ("ENGINESMITH_STORE", "ENGINESMITH_API_KEY", "PREFECT_API_URL"):
        os.environ.pop(name, None)

    run("demo.train_adapter", FOLDER / ADAPTER)
    if reason := serving.why_unavailable():
        print(f"Going without Triton: {reason}")
    run("enginesmith", "build", without_triton() if reason else RECIPE)
    run("enginesmith", "fetch", NAME, RELEASE)

    if reason:
        ask_engine()
    else:
        chat_through_openai()
    print(f"\nDone in {time.monotonic() - start:.0f} s. Open {RELEASE / 'report.html'}")


if __name__ == "__main__":
    main()
