"""`bench`: throughput and latency of a fetched release."""

import contextlib
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from enginesmith.cli.output import JsonOption, print_json, stdout

app = typer.Typer()


@app.command()
def bench(
    dest: Annotated[Path, typer.Argument(help="A folder that `fetch` filled.")],
    requests: Annotated[int, typer.Option(help="How many to send.")] = 32,
    input_mean: Annotated[
        int | None, typer.Option(help="Prompt tokens. Default: 128, or what fits.")
    ] = None,
    input_stdev: Annotated[
        float | None, typer.Option(help="Default: a quarter of the mean.")
    ] = None,
    output_mean: Annotated[
        int | None, typer.Option(help="New tokens. Default: 32, or what fits.")
    ] = None,
    output_stdev: Annotated[
        float | None, typer.Option(help="Default: a quarter of the mean.")
    ] = None,
    task_ids: Annotated[
        int | None,
        typer.Option(help="LoRA task ids to spread over. Default: one per adapter. 0: none."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the dataset.")] = 0,
    timeout_seconds: Annotated[float, typer.Option(help="For the whole run.")] = 1800,
    workdir: Annotated[
        Path | None, typer.Option(help="Keep the dataset and the logs under this folder.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Measure a fetched release's tokens per second and latency."""
    from pydantic import ValidationError

    from enginesmith.bench import run_benchmark
    from enginesmith.bench.settings import BenchSettings
    from enginesmith.engine.runtime import Bundle
    from enginesmith.errors import InputError
    from enginesmith.registry.manifest import read_fetched
    from enginesmith.toolchains import load_toolchain
    from enginesmith.toolchains.settings import ToolchainSettings

    try:
        settings = BenchSettings(
            requests=requests,
            input_mean=input_mean,
            input_stdev=input_stdev,
            output_mean=output_mean,
            output_stdev=output_stdev,
            task_ids=task_ids,
            seed=seed,
            timeout_seconds=timeout_seconds,
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}.") from None
    target, bundle = read_fetched(dest).target, Bundle(dest)
    toolchain = load_toolchain(ToolchainSettings.of(target))
    toolchain.measure(bundle.engine.world_size, to_build=False)
    with contextlib.ExitStack() as stack:
        folder = workdir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        result = run_benchmark(bundle, toolchain, settings, folder)
    if json:
        print_json(result.model_dump())
        return
    latency = ", ".join(f"{name} {value:,.0f}" for name, value in result.latency_ms)
    stdout.print(
        f"{result.requests} requests over {result.task_ids} task ids in {result.seconds:.2f} s, "
        f"by {result.tool} on {result.gpu}\n"
        f"Tokens:      {result.input_tokens:,} in, {result.output_tokens:,} out\n"
        f"Throughput:  {result.tokens_per_second:,.1f} tokens/s, "
        f"{result.requests_per_second:,.2f} requests/s\n"
        f"Latency, ms: {latency}"
    )
