"""`init` and `plan`."""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from enginesmith.cli.output import (
    JsonOption,
    RecipeArgument,
    StoreOption,
    VariantOption,
    print_json,
    stderr,
    stdout,
)
from enginesmith.errors import EnginesmithError, InputError

app = typer.Typer()


@app.command()
def init(
    model: Annotated[str, typer.Argument(help="A Hub id, a folder or an s3:// prefix.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file to write. It must not exist.")
    ] = Path("recipe.yaml"),
    name: Annotated[str | None, typer.Option(help="The release's name.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a commented starter recipe, and show it."""
    from enginesmith.files import write_atomically
    from enginesmith.recipe.starter import name_for, starter_recipe
    from enginesmith.sources.locations import Reference
    from enginesmith.values import check_name

    if output.exists() and (output.stat().st_size or not output.is_file()):
        raise InputError(f"{output} already exists. Name a new file with --output.")
    reference = Reference("model", model).located(Path.cwd())
    name = check_name(name or name_for(reference.location), "--name")
    if reference.scheme == "folder" and not Path(model).is_absolute():
        model = f"./{os.path.relpath(reference.location, output.resolve().parent)}"
    text = starter_recipe(model, name)
    write_atomically(output, text.encode())
    if as_json:
        print_json({"recipe": str(output), "name": name})
    else:
        stdout.print(text, end="")
        stderr.print(f"Wrote {output}. Next: enginesmith plan {shlex.quote(str(output))}")


@app.command()
def plan(
    recipe: RecipeArgument,
    variant: VariantOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a recipe without a GPU or a weight download, and say what would run and why."""
    from enginesmith.pipeline.context import Options
    from enginesmith.pipeline.planning import load_checked
    from enginesmith.pipeline.preview import preview
    from enginesmith.pipeline.start import plan_run
    from enginesmith.pipeline.summary import Failure
    from enginesmith.store import open_store

    opened = open_store(store)
    recipes = load_checked(recipe, opened, variant)
    plans: dict[str, dict[str, Any]] = {}
    failures: dict[str, Failure | None] = {}
    for each in recipes:
        name = str(each.variant_name)
        try:
            plans[name] = preview(plan_run(each, opened, Options(), download=False))
            failures[name] = None
        except EnginesmithError as error:
            if not each.variant:
                raise
            plans[name], failures[name] = {"error": str(error)}, Failure.of(error)
    failure = Failure.of_variants(failures)
    if not as_json:
        sound = (document for name, document in plans.items() if not failures[name])
        stdout.print("\n\n".join("\n".join(_describe(document)) for document in sound))
    elif each.variant:
        print_json({"name": each.name, "variants": plans, "error": failure and failure.message})
    else:
        print_json(plans[name])
    if failure:
        raise failure.error()


def _describe(plan: dict[str, Any]) -> Iterator[str]:
    from enginesmith.machine import Target
    from enginesmith.store.disk import show_size

    variant = f" ({plan['variant']})" if plan["variant"] else ""
    yield f"{plan['name']}{variant}: {Target(**plan['target'])}"
    for stage, state in plan["stages"].items():
        notes = ["; ".join(plan["reasons"].get(stage, []))]
        if state == "run" and (needs := plan["estimates"].get(stage)):
            disk, memory = show_size(needs["disk_bytes"]), show_size(needs["memory_bytes"])
            notes.append(f"(about {disk} of disk, {memory} of memory)")
        yield f"  {stage:<10}{state:<9}{' '.join(notes)}".rstrip()
    keys = (f"{name} {key[:12]}" for name, key in plan["keys"].items() if name != "release")
    yield f"cache keys: {', '.join(keys)}"
    if plan["release"]:
        yield f"release: {plan['name']}@{plan['release'][:12]}"
    yield "limits: " + ", ".join(f"{name} {value}" for name, value in plan["limits"].items())
    if plan["gpu_memory"]:
        yield from _describe_memory(plan["gpu_memory"], plan["limits"]["max_batch_size"])
    yield from _describe_prompts(plan["prompts"])
    if config := plan["serve_config"]:
        yield "trtllm-serve's configuration:"
        yield from (f"  {name}: {json.dumps(value)}" for name, value in config.items())
    else:
        yield f"command: {shlex.join(plan['build_command'])}"
    yield from (f"warning: {warning}" for warning in plan["warnings"])


def _describe_memory(memory: dict[str, int], max_batch_size: int) -> Iterator[str]:
    weights, working, cache, total = (
        f"{memory[f'{part}_bytes'] / 2**30:.1f} GiB"
        for part in ("weights", "working", "kv_cache", "total")
    )
    yield (
        f"GPU memory, estimated: of each GPU's {total}, weights take {weights}, activations and "
        f"CUDA {working}, and the KV cache {cache}"
    )
    sequences = memory["sequences"]
    batch = f", but max_batch_size is {max_batch_size:,}" if sequences > max_batch_size else ""
    yield (
        f"  the KV cache holds {memory['kv_cache_tokens']:,} tokens, so {sequences:,} of the "
        f"longest sequences ({memory['sequence_tokens']:,} tokens) fit at once{batch}"
    )


def _describe_prompts(prompts: dict[str, Any]) -> Iterator[str]:
    calibration = f", and {prompts['calibration']:,} for calibration" * bool(prompts["calibration"])
    yield f"prompts: {prompts['count']:,} of your own{calibration}"
    for prompt in prompts["first"]:
        is_printable = isinstance(prompt, str) and prompt.replace("\n", "").isprintable()
        yield f"  {json.dumps(prompt, ensure_ascii=not is_printable)}"
