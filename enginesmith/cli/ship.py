"""`enginesmith ship`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from enginesmith.cli.build import RemoteOption, RevalidateOption, run_build
from enginesmith.cli.output import JsonOption, StoreOption, named_sources
from enginesmith.cli.registry import BackendOption, GpuOption, ReleaseArgument, VersionOption
from enginesmith.errors import InputError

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
    remote: RemoteOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Publish a release plus an adapter. Later builds on that channel keep the adapter."""
    from enginesmith.pipeline.context import Options
    from enginesmith.pipeline.shipping import AdapterChanges, recipe_of
    from enginesmith.recipe.schema import Adapter
    from enginesmith.registry import Registry
    from enginesmith.registry.references import ReleaseReference
    from enginesmith.registry.selection import select_one
    from enginesmith.store import open_store

    if not adapters and not remove:
        raise InputError("Say what to ship, as in sales=./sales, or what to --remove.")
    added = {
        name: Adapter(source=source).moved(lambda reference: reference.located(Path.cwd()))
        for name, source in named_sources(adapters or [], "adapter").items()
    }
    opened, reference = open_store(store), ReleaseReference.parse(release)
    registry = Registry(opened)
    catalog, chosen = select_one(registry, release, gpu, toolchain_version, backend)
    catalog.check_not_revoked(chosen)
    base = registry.manifest(catalog.name, chosen.id)
    options = Options(
        reproduce=shlex.join(
            ["enginesmith", *sys.argv[1:], *([] if revalidate else ["--revalidate"])]
        ),
        channel=channel or ("latest" if reference.is_release else reference.selector),
        revalidate=revalidate,
    )
    changes = AdapterChanges(added, remove or (), base)
    # The fleet reads the release's recipe itself, because its folders are on the workers.
    recipe = None if remote else recipe_of(base, opened)
    run_build(recipe, opened, options, changes, remote=remote, as_json=as_json)
