"""`enginesmith fetch`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from enginesmith.cli.output import JsonOption, StoreOption, print_json, stderr, stdout
from enginesmith.cli.registry import BackendOption, PublicKeyOption

app = typer.Typer()


@app.command()
def fetch(
    release: Annotated[
        str, typer.Argument(help="NAME, NAME@CHANNEL or NAME@RELEASE, also after enginesmith://.")
    ],
    dest: Annotated[str, typer.Argument(help="A new or empty folder, or an earlier fetch.")],
    variant: Annotated[
        str | None, typer.Option(help="Default: the recipe's first that the machine can run.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="The GPU it will run on. Default: this machine's.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="How many GPUs it will have. Default: this machine's.")
    ] = None,
    toolchain_version: Annotated[
        str | None,
        typer.Option(help="The TensorRT-LLM or torch it will run with. Default: the installed."),
    ] = None,
    backend: BackendOption = None,
    serving_path: Annotated[
        str | None, typer.Option(help="Where Triton will see DEST, if under another path.")
    ] = None,
    allow_stale: Annotated[
        bool,
        typer.Option("--allow-stale", help="If S3 is down, keep DEST's copy once it is verified."),
    ] = False,
    public_key: PublicKeyOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Download a release, verify every byte, and swap it into DEST."""
    from enginesmith.fetching import kserve
    from enginesmith.fetching.fetch import fetch as fetch_release
    from enginesmith.registry.references import short
    from enginesmith.store.disk import show_size

    wanted: dict[str, Any] = {
        "variant": variant,
        "gpu": gpu,
        "gpus": gpus,
        "toolchain_version": toolchain_version,
        "backend": backend,
    }
    if release.startswith(kserve.SCHEME):
        release, in_uri = kserve.parse_storage_uri(release)
        wanted |= in_uri  # the command holds the cluster's defaults, and the URI a team's choice
        kserve.use_cluster_ca_bundle()
    with _progress_bar() as progress:
        fetched = fetch_release(
            release,
            dest,
            store=store,
            **wanted,
            serving_path=serving_path,
            allow_stale=allow_stale,
            public_key=public_key or None,
            progress=progress,
        )
    manifest = fetched.manifest
    if as_json:
        print_json(
            {
                "name": manifest.name,
                "release": manifest.id,
                "target": manifest.target.model_dump(),
                "variant": manifest.variant,
                "path": fetched.path,
                "bytes": manifest.size,
                "bytes_moved": fetched.bytes_moved,
                "changed": fetched.changed,
                "stale": fetched.stale,
                "signed_by": fetched.signed_by,
            }
        )
        return
    variant = f"{manifest.variant}, " if manifest.variant else ""
    signed = f" Signed by the key {short(fetched.signed_by)}." if fetched.signed_by else ""
    stdout.print(
        f"{fetched.path} {'now' if fetched.changed else 'already'} holds "
        f"{manifest.name}@{short(manifest.id)} ({variant}{manifest.target}): "
        f"{show_size(manifest.size)} verified, {show_size(fetched.bytes_moved)} downloaded.{signed}"
    )


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    with progress.Progress(*columns, console=stderr, transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda count, total: bar.update(task, advance=count, total=total)
