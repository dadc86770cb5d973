"""`convert` and `convert-lora`: those two stages alone, with no recipe and no store."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from enginesmith.cli.output import JsonOption, print_json, stderr, stdout

app = typer.Typer()

_SOURCE = "A folder, an s3:// prefix or a Hub id."

Out = Annotated[Path, typer.Argument(help="A new or empty folder. It appears whole or not at all.")]
DtypeOption = Annotated[
    str,
    typer.Option(
        help="float16, bfloat16 or float32. auto is the model's own; float32 becomes float16."
    ),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]
Subfolder = Annotated[str | None, typer.Option(help="The folder within the source.")]


@app.command()
def convert(
    model: Annotated[str, typer.Argument(help=_SOURCE)],
    out: Out,
    dtype: DtypeOption = "auto",
    tp_size: Annotated[int, typer.Option(min=1, help="Tensor-parallel ranks.")] = 1,
    pp_size: Annotated[int, typer.Option(min=1, help="Pipeline stages.")] = 1,
    merge: Annotated[
        list[str] | None, typer.Option(help="A LoRA adapter to fold in. May be repeated.")
    ] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    json: JsonOption = False,
) -> None:
    """Convert a Hugging Face model, such as a Llama or a Qwen, to a TensorRT-LLM checkpoint."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on our cores

    from enginesmith.checkpoint import convert_checkpoint, read_convertible
    from enginesmith.files import new_folder
    from enginesmith.lora.spec import read_adapter
    from enginesmith.model.config import check_layout, resolve_dtype
    from enginesmith.sources import local_copy, source_warnings
    from enginesmith.sources.companions import adapter_tokenizer_warnings

    # Everything that the configs can show is refused before any weights are downloaded.
    place: dict[str, Any] = {"revision": revision, "subfolder": subfolder}
    configs = local_copy(model, "model", weights=False, **place)
    spec = read_convertible(configs)
    check_layout(spec, tp_size, pp_size)
    resolved, warnings = resolve_dtype(spec, dtype)
    warnings += source_warnings(model, "model", **place)
    for adapter in merge or ():
        settings = local_copy(adapter, "adapter", weights=False)
        warnings += read_adapter(settings, spec, merged=True).warnings
        warnings += source_warnings(adapter, "adapter")
        warnings += adapter_tokenizer_warnings(settings, configs)
    with new_folder(out) as folder:
        convert_checkpoint(
            local_copy(model, "model", **place),
            folder,
            dtype=resolved,
            tp_size=tp_size,
            pp_size=pp_size,
            merge=[local_copy(adapter, "adapter") for adapter in merge or ()],
        )
        files = _sizes(folder)
    facts = {"dtype": resolved, "tp_size": tp_size, "pp_size": pp_size}
    _report(out, files, f"{resolved}, TP {tp_size}, PP {pp_size}", facts, warnings, json)


@app.command()
def convert_lora(
    adapter: Annotated[str, typer.Argument(help=_SOURCE)],
    out: Out,
    model: Annotated[
        str,
        typer.Option(help="The base model. Its weights are read only to check saved embeddings."),
    ],
    dtype: DtypeOption = "auto",
    revision: Revision = None,
    subfolder: Subfolder = None,
    json: JsonOption = False,
) -> None:
    """Pack a PEFT LoRA adapter into the two arrays that TensorRT-LLM's runtimes take."""
    from enginesmith.files import new_folder
    from enginesmith.lora import convert_adapter
    from enginesmith.lora.spec import read_adapter
    from enginesmith.model.config import read_model, resolve_dtype
    from enginesmith.sources import local_copy, source_warnings
    from enginesmith.sources.companions import adapter_tokenizer_warnings

    place: dict[str, Any] = {"revision": revision, "subfolder": subfolder}
    configs = local_copy(model, "model", weights=False)
    base = read_model(configs)
    resolved, _ = resolve_dtype(base, dtype)
    settings = local_copy(adapter, "adapter", weights=False, **place)
    spec = read_adapter(settings, base)
    warnings = [*spec.warnings, *source_warnings(adapter, "adapter", **place)]
    warnings += adapter_tokenizer_warnings(settings, configs)
    with new_folder(out) as folder:
        source = local_copy(adapter, "adapter", **place)
        convert_adapter(
            source,
            folder,
            model=base,
            dtype=resolved,
            peft=False,
            base=lambda: local_copy(model, "model"),
        )
        files = _sizes(folder)
    needs = spec.capacity
    summary = f"{resolved}, rank {needs.max_rank}, modules {' '.join(needs.modules)}"
    facts = {"dtype": resolved, **needs.model_dump()}
    _report(out, files, summary, facts, warnings, json)


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}


def _report(
    out: Path,
    files: dict[str, int],
    summary: str,
    facts: dict[str, Any],
    warnings: list[str],
    json: bool,
) -> None:
    for warning in warnings:
        stderr.print(f"warning: {warning}")
    if json:
        print_json({"out": out, **facts, "files": files, "warnings": warnings})
    else:
        stdout.print(f"Wrote {out}: {summary}, {sum(files.values()) / 1e6:,.1f} MB")
