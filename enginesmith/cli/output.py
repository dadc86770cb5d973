"""Options and printing that every command shares."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from enginesmith.errors import InputError

# Markup is off because names, paths and model output are users' text.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON document on standard output.")
]
RecipeArgument = Annotated[Path, typer.Argument(help="A recipe file.")]
VariantOption = Annotated[str | None, typer.Option(help="Of several variants, only this one.")]
StoreOption = Annotated[
    str | None,
    typer.Option("--store", help="A folder or s3://bucket/prefix. Default: ENGINESMITH_STORE."),
]

printed_json = False


def named_sources(pairs: list[str], option: str) -> dict[str, str]:
    """Read adapters that are given on the command line as NAME=SOURCE."""
    from enginesmith.values import check_name

    named: dict[str, str] = {}
    for pair in pairs:
        name, _, source = pair.partition("=")
        if not source:
            raise InputError(f"{option} {pair}: expected NAME=DIR, such as support=./support.")
        if check_name(name, option) in named:
            raise InputError(f"{option}: '{name}' is given twice. Give each its own name.")
        named[name] = source
    return named


def print_json(document: Any) -> None:
    global printed_json
    printed_json = True
    sys.stdout.write(json.dumps(document, indent=2, default=str) + "\n")
