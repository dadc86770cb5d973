"""`bench`: throughput and latency of a fetched release."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from enginesmith.cli.output import JsonOption, print_json, stdout
from enginesmith.errors import InputError

if TYPE_CHECKING:
    from enginesmith.bench.result import BenchResult, Latency
    from enginesmith.bench.settings import BenchSettings

app = typer.Typer()

_LISTS = ("--concurrency", "--request-rate")
_NUMBERS = re.compile(r"[\d.,]*\d[\d.,]*")


class _ListingCommand(TyperCommand):
    """Reads `--concurrency 1 8 32` as that option given three times."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        option = None
        for word in args:
            if option and _NUMBERS.fullmatch(word):
                spelled += [word] if spelled[-1] == option else [option, word]
            else:
                option = name if (name := word.partition("=")[0]) in _LISTS else None
                spelled.append(word)
        return super().parse_args(ctx, spelled)


def _load_option(text: str, **more: Any) -> Any:
    return typer.Option(
        help=text, rich_help_panel="Under load, through the OpenAI endpoint", **more
    )


@app.command(cls=_ListingCommand)
def bench(
    dest: Annotated[Path, typer.Argument(help="A folder that `fetch` filled.")],
    requests: Annotated[
        int, typer.Option(help="How many to send; under load, in each round.")
    ] = 32,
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
    concurrency: Annotated[
        list[str] | None, _load_option("Requests in flight, such as 1 8 32.", metavar="N...")
    ] = None,
    request_rate: Annotated[
        list[str] | None, _load_option("Arrivals per second, such as 0.5 2.", metavar="N...")
    ] = None,
    prompts_file: Annotated[
        Path | None, _load_option("Your own prompts, in a text, JSON or CSV file.")
    ] = None,
    ttft_ms: Annotated[
        float | None, _load_option("Limit on the time to first token. Default: the recipe's.")
    ] = None,
    tpot_ms: Annotated[
        float | None, _load_option("Limit on the time per output token. Default: the recipe's.")
    ] = None,
    rounds: Annotated[int, _load_option("Repeats of each level, which give the noise.")] = 3,
    seed: Annotated[int, typer.Option(help="Of the dataset.")] = 0,
    timeout_seconds: Annotated[float, typer.Option(help="For the whole run.")] = 1800,
    workdir: Annotated[
        Path | None, typer.Option(help="Keep the dataset and the logs under this folder.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Measure a fetched release's throughput and latency, in full batches or under load."""
    from enginesmith.bench.run import run_benchmark
    from enginesmith.engine.runtime import Bundle
    from enginesmith.prompts import read_prompts
    from enginesmith.registry.manifest import read_fetched
    from enginesmith.serving.settings import ServingSettings
    from enginesmith.toolchains import load_toolchain
    from enginesmith.toolchains.settings import ToolchainSettings

    given = {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms}
    limits = {name: value for name, value in given.items() if value is not None}
    options: dict[str, Any] = {
        "requests": requests,
        "input_mean": input_mean,
        "input_stdev": input_stdev,
        "output_mean": output_mean,
        "output_stdev": output_stdev,
        "task_ids": task_ids,
        "concurrency": " ".join(concurrency or ()),
        "request_rate": " ".join(request_rate or ()),
        "prompts": read_prompts(prompts_file) if prompts_file else (),
        "rounds": rounds,
        "seed": seed,
        "timeout_seconds": timeout_seconds,
    }
    settings = _settings(options, limits)
    manifest, bundle = read_fetched(dest), Bundle(dest)
    if settings.under_load:
        stated = (manifest.benchmark or {}).get("limits") or {}
        settings = _settings(options, stated | limits)
    serving = ServingSettings(
        chunked_context=manifest.recipe.get("serving", {}).get("chunked_context", False)
    )
    toolchain = load_toolchain(ToolchainSettings.of(manifest.target))
    toolchain.measure(bundle.engine.world_size, to_build=False)
    with contextlib.ExitStack() as stack:
        folder = workdir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        result = run_benchmark(bundle, toolchain, settings, folder, serving)
    if json:
        print_json(result.model_dump())
    else:
        stdout.print("\n".join(_levels_text(result) if result.levels else _batches_text(result)))


def _settings(options: dict[str, Any], limits: dict[str, Any]) -> "BenchSettings":
    from pydantic import ValidationError

    from enginesmith.bench.settings import BenchSettings

    try:
        return BenchSettings.model_validate({**options, "limits": limits or None})
    except ValidationError as error:
        first = error.errors()[0]
        name = [part for part in first["loc"] if isinstance(part, str)][-1]
        raise InputError(f"--{name.replace('_', '-')}: {first['msg']}.") from None


def _batches_text(result: "BenchResult") -> Iterator[str]:
    yield (
        f"{result.requests} requests over {result.task_ids} task ids in {result.seconds:.2f} s, "
        f"by {result.tool} on {result.gpu}"
    )
    yield f"Tokens:      {result.input_tokens:,} in, {result.output_tokens:,} out"
    yield (
        f"Throughput:  {result.tokens_per_second:,.1f} tokens/s, "
        f"{result.requests_per_second:,.2f} requests/s"
    )
    yield "Latency, ms: " + ", ".join(f"{name} {value:,.0f}" for name, value in result.latency_ms)


def _levels_text(result: "BenchResult") -> Iterator[str]:
    rounds = len(result.levels[0].rounds)
    yield (
        f"Requests of about {result.input_tokens / result.requests:,.0f} tokens in and "
        f"{result.output_tokens / result.requests:,.0f} out, over {result.task_ids} task ids, "
        f"in {rounds} round{'s' * (rounds > 1)} on {result.gpu}\n"
    )
    times = ("TTFT MS (P50/P90/P99)", "TPOT MS (P50/P90/P99)")
    rows = [("LOAD", "REQUESTS", *times, "TOKENS/S", "REQUESTS/S", "GOODPUT")]
    for level in result.levels:
        noise = "" if level.noise_percent is None else f" ± {level.noise_percent:.0f}%"
        rows.append(
            (
                level.label,
                f"{level.requests:,}",
                _percentiles(level.ttft_ms, digits=0),
                _percentiles(level.tpot_ms, digits=1),
                f"{level.tokens_per_second:,.1f}{noise}",
                f"{level.requests_per_second:,.2f}",
                f"{level.goodput:,.2f}" if result.limits else "-",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    if not result.limits:
        yield "\nGoodput needs limits: give --ttft-ms or --tpot-ms."
        return
    stated = ", ".join(f"{name} {limit:g}" for name, limit in result.limits.stated.items())
    yield f"\nGoodput is the requests per second within the limits: {stated}."
    yield from result.misses or ["Every level meets them at p90."]


def _percentiles(latency: "Latency | None", digits: int) -> str:
    values = (latency.p50, latency.p90, latency.p99) if latency else ()
    return " / ".join(f"{value:,.{digits}f}" for value in values) or "-"
