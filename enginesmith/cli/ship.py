"""`enginesmith ship`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from enginesmith.cli.build import RemoteOption, RevalidateOption, build_here, run_and_print
from enginesmith.cli.output import JsonOption, StoreOption, VariantOption, named_sources
from enginesmith.cli.registry import BackendOption, GpuOption, ReleaseArgument, VersionOption
from enginesmith.errors import InputError
from enginesmith.fleet.connection import configure_prefect

app = typer.Typer()


@app.command()
def ship(
    release: ReleaseArgument,
    adapters: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ADAPTER=SOURCE]...", help="Adapters to add or replace."),
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="ADAPTER", help="Take a shipped adapter off.")
    ] = None,
    channel: Annotated[
        str | None, typer.Option(help="The channel to move. Default: the release's, or latest.")
    ] = None,
    revalidate: RevalidateOption = False,
    gpu: GpuOption = None,
    toolchain_version: VersionOption = None,
    backend: BackendOption = None,
    variant: VariantOption = None,
    remote: RemoteOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Publish a release plus an adapter. Later builds on that channel keep the adapter."""
    from enginesmith.pipeline.context import Options
    from enginesmith.pipeline.shipping import AdapterChanges, recipe_of
    from enginesmith.pipeline.summary import BuildOutcome
    from enginesmith.recipe.schema import Adapter
    from enginesmith.registry import Registry
    from enginesmith.registry.references import ReleaseReference
    from enginesmith.registry.selection import select_variants
    from enginesmith.store import open_store

    if not adapters and not remove:
        raise InputError("Say what to ship, as in sales=./sales, or what to --remove.")
    added = {
        name: Adapter(source=source).moved(lambda reference: reference.located(Path.cwd()))
        for name, source in named_sources(adapters or [], "adapter").items()
    }
    opened, reference = open_store(store), ReleaseReference.parse(release)
    registry = Registry(opened)
    catalog, chosen = select_variants(registry, release, gpu, toolchain_version, backend, variant)
    for each in chosen:
        catalog.check_not_revoked(each)
    bases = [registry.manifest(catalog.name, each.id) for each in chosen]
    options = Options(
        reproduce=shlex.join(
            ["enginesmith", *sys.argv[1:], *([] if revalidate else ["--revalidate"])]
        ),
        channel=channel or ("latest" if reference.is_release else reference.selector),
        revalidate=revalidate,
    )
    changes = [AdapterChanges(added, remove or (), base) for base in bases]

    def run() -> BuildOutcome:
        if not remote:
            recipes = [recipe_of(base, opened) for base in bases]
            return build_here([*zip(recipes, changes, strict=True)], opened, options)
        configure_prefect()
        from enginesmith.fleet.submit import submit_adapters

        # The fleet reads a release's recipe itself, because its folders are on the workers.
        onto = ",".join(f"{base.name}@{base.id}" for base in bases)
        return submit_adapters(onto, changes[0], opened, options)

    run_and_print(run, opened, as_json)
