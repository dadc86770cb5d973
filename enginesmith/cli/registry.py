"""`enginesmith list`, `show`, `promote`, `rollback`, `revoke`, `verify` and `gc`."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from enginesmith.cli.output import JsonOption, StoreOption, VariantOption, print_json
from enginesmith.errors import InputError, IntegrityError
from enginesmith.redaction import printable

if TYPE_CHECKING:
    from enginesmith.registry import Registry

app = typer.Typer()

ReleaseArgument = Annotated[str, typer.Argument(help="NAME, NAME@CHANNEL or NAME@RELEASE.")]
GpuOption = Annotated[str | None, typer.Option(help="Of a channel's targets, only this GPU.")]
VersionOption = Annotated[
    str | None, typer.Option(help="Of a channel's targets, only this toolchain version.")
]
BackendOption = Annotated[
    Literal["tensorrt", "pytorch"] | None,
    typer.Option(help="Of a channel's targets, only engines, or only releases without one."),
]
PublicKeyOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PEM",
        help="Require a signature by this key, or by any if repeated. "
        "Default: ENGINESMITH_PUBLIC_KEY.",
    ),
]


@app.command("list")
def list_releases(
    name: Annotated[str | None, typer.Argument(help="Default: every name.")] = None,
    history: Annotated[
        bool, typer.Option("--history", help="List the channels' moves instead.")
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """List releases and the channels that point at them."""
    from enginesmith.registry import views

    registry = _open(store)
    catalogs, damaged = (
        registry.catalogs() if name is None else ([registry.existing_catalog(name)], {})
    )
    rows_of = views.history_of if history else views.releases_of
    rows = [row for catalog in catalogs for row in rows_of(registry.with_tp_sizes(catalog))]
    table = views.history_text(rows) if history else views.releases_text(rows)
    nothing = [f"{registry.store.location} has no releases."]
    document = {
        "history" if history else "releases": rows,
        **({"damaged": damaged} if damaged else {}),
    }
    _print(as_json, document, table if catalogs or damaged else nothing)
    if damaged:
        raise IntegrityError("\n".join(damaged.values()))


@app.command()
def show(
    release: ReleaseArgument,
    other: Annotated[str | None, typer.Argument(help="A second release, to compare.")] = None,
    gpu: GpuOption = None,
    toolchain_version: VersionOption = None,
    backend: BackendOption = None,
    variant: VariantOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show where a release came from and what it cost, or how two differ."""
    from enginesmith.cli.comparison import behaviour_text, compare_behaviour
    from enginesmith.registry import views
    from enginesmith.registry.selection import select_one, select_variants

    registry, which = _open(store), (gpu, toolchain_version, backend, variant)
    if other is None:
        catalog, chosen = select_variants(registry, release, *which)
        shown = [views.provenance(catalog, registry.manifest(catalog.name, r.id)) for r in chosen]
        variants = {"name": catalog.name, "variants": {each["variant"]: each for each in shown}}
        lines = [line for each in shown for line in ("", *views.provenance_text(each))]
        _print(as_json, variants if len(shown) > 1 else shown[0], lines[1:])
        return
    catalog, first = select_one(registry, release, *which)
    manifest = registry.manifest(catalog.name, first.id)
    catalog, second = select_one(registry, other, *which)
    newer = registry.manifest(catalog.name, second.id)
    compared = views.comparison(manifest, newer) | compare_behaviour(
        registry.backend, manifest, newer
    )
    _print(as_json, compared, [*views.comparison_text(compared), *behaviour_text(compared)])


@app.command()
def promote(
    release: ReleaseArgument,
    channel: Annotated[str, typer.Argument(help="The channel to point at it.")],
    gpu: GpuOption = None,
    toolchain_version: VersionOption = None,
    backend: BackendOption = None,
    variant: VariantOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Point a channel at a release, or at all that another channel holds."""
    from enginesmith.registry.references import ReleaseReference, short
    from enginesmith.registry.selection import select

    registry = _open(store)
    catalog, releases = select(registry, release, gpu, toolchain_version, backend, variant)
    source = ReleaseReference.parse(release)
    ids, from_channel = [r.id for r in releases], None if source.is_release else source.selector
    outcomes = registry.promote(catalog.name, ids, channel, from_channel)
    moves = list(zip(releases, outcomes, strict=True))
    rows = [
        {"release": r.id, "target": r.target.model_dump(), "variant": r.variant, "outcome": how}
        for r, how in moves
    ]
    lines = [
        f"{catalog.name}@{channel} {'now' if how == 'moved' else 'already'} points at "
        f"{short(r.id)} for {r.label}."
        for r, how in moves
    ]
    _print(as_json, {"name": catalog.name, "channel": channel, "releases": rows}, lines)


@app.command()
def rollback(
    channel: Annotated[str, typer.Argument(help="NAME@CHANNEL, or NAME for its latest.")],
    gpu: GpuOption = None,
    toolchain_version: VersionOption = None,
    backend: BackendOption = None,
    variant: VariantOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Move a channel back one release. Scheduled runs leave it there until a person moves it."""
    from enginesmith.registry.references import ReleaseReference, short
    from enginesmith.registry.selection import moved_last, select_variants

    reference = ReleaseReference.parse(channel)
    if reference.is_release:
        raise InputError(f"{reference} is a release. Name the channel to roll back: NAME@CHANNEL.")
    registry = _open(store)
    catalog, chosen = select_variants(registry, channel, gpu, toolchain_version, backend, variant)
    moves = [
        (was, registry.rollback(reference.name, reference.selector, was.id))
        for was in moved_last(catalog, reference.selector, chosen)
    ]
    rows = {was.variant: {"was": was.id, "release": now.id} for was, now in moves}
    document = {"name": reference.name, "channel": reference.selector, **rows[moves[0][0].variant]}
    lines = [
        f"{reference} went back from {short(was.id)} to {short(now.id)} for {now.label}."
        for was, now in moves
    ]
    lines.append("Scheduled runs leave it there until someone promotes or builds to it.")
    _print(as_json, document | ({} if None in rows else {"variants": rows}), lines)


@app.command()
def revoke(
    release: Annotated[str, typer.Argument(help="NAME@RELEASE or NAME@CHANNEL.")],
    reason: Annotated[str, typer.Option(help="Shown to whoever tries to fetch it.")],
    gpu: GpuOption = None,
    toolchain_version: VersionOption = None,
    backend: BackendOption = None,
    variant: VariantOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Block a release from being fetched or promoted, for good."""
    from enginesmith.registry.references import short
    from enginesmith.registry.selection import select_one

    if "@" not in release:
        raise InputError("Revoking cannot be undone, so say which release: NAME@RELEASE.")
    registry = _open(store)
    catalog, chosen = select_one(registry, release, gpu, toolchain_version, backend, variant)
    revoked = registry.revoke(catalog.name, chosen.id, reason)
    channels = catalog.channels_at().get(chosen.id, [])
    lines = [f"{catalog.name}@{short(chosen.id)} is revoked: {revoked.reason}"] + [
        f"Fetching {catalog.name}@{channel} fails until you roll it back or promote to it."
        for channel in channels
    ]
    document = {"name": catalog.name, "release": chosen.id, "channels": channels}
    _print(as_json, {**document, "revoked": revoked.model_dump(mode="json")}, lines)


@app.command()
def verify(
    release: Annotated[
        str | None,
        typer.Argument(help="NAME@CHANNEL, NAME@RELEASE or all of NAME. Default: every name."),
    ] = None,
    repair: Annotated[
        bool,
        typer.Option("--repair", help="Rebuild NAME's catalog if it is damaged, stale or gone."),
    ] = False,
    public_key: PublicKeyOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every catalog and every byte. The next build remakes the files that are damaged."""
    from enginesmith.registry import verify as checks
    from enginesmith.registry.references import ReleaseReference, short
    from enginesmith.registry.selection import select_all
    from enginesmith.registry.signing.signatures import trusted_keys
    from enginesmith.store.backend import AccessError
    from enginesmith.store.documents import NewerFormatError
    from enginesmith.store.mark import check_is_store

    registry, keys = _open(store), trusted_keys(public_key or None)
    if repair and release is None:
        raise InputError("Say which name to repair: `enginesmith verify NAME --repair`.")
    with suppress(AccessError):  # a reader sees one name, and nothing else of the store
        check_is_store(registry.backend)
    names = registry.names() if release is None else [ReleaseReference.parse(release).name]
    lines = checks.repair_catalog(registry, names[0]) if repair else []
    repaired, wanted, catalogs = bool(lines), [], {}
    for name in names:
        if problems := checks.catalog_problems(registry, name):
            catalogs[name] = problems
            lines += [f"{name}  CATALOG DAMAGED", *(f"  {problem}" for problem in problems)]
        with suppress(IntegrityError, NewerFormatError):  # already among the problems
            if release or registry.catalog(name).releases:
                wanted += select_all(registry, release or name)
    checked = list(checks.verify(registry, wanted, keys))
    for each in checked:
        lines += [f"{each.name}@{short(each.release)}  {'DAMAGED' if each.problems else 'ok'}"]
        lines += [f"  {problem}" for problem in each.problems]
    damaged = sum(bool(each.problems) for each in checked)
    document = {"passed": not (damaged or catalogs), "repaired": repaired, "catalogs": catalogs}
    nothing = [f"{registry.store.location} has no release to check."]
    _print(as_json, {**document, "releases": [*map(asdict, checked)]}, lines or nothing)
    if catalogs:
        raise IntegrityError(
            " ".join(
                f"The catalog of '{name}' needs `enginesmith verify {name} --repair`."
                for name in catalogs
            )
        )
    if damaged:
        raise IntegrityError(f"Damaged: {damaged} of {len(checked)}. Build the recipe again.")


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    keep: Annotated[
        int, typer.Option(min=0, help="Keep this many newest releases per target and variant.")
    ] = 5,
    keep_days: Annotated[
        float, typer.Option(min=0, help="Keep releases made and cache entries used this recently.")
    ] = 30,
    grace_seconds: Annotated[
        float, typer.Option(min=0, max=86400, help="The wait between marking and deleting.")
    ] = 30,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove what no channel, rollback, running build or retention rule needs."""
    from enginesmith.registry import views
    from enginesmith.registry.garbage import Retention
    from enginesmith.registry.gc import collect, find_garbage
    from enginesmith.store.disk import show_size

    registry, retention = _open(store), Retention(keep, keep_days)
    if dry_run:
        garbage = find_garbage(registry, retention)
    else:
        garbage = collect(registry, retention, grace_seconds)
        registry.store.trim_work_area()
    found = {
        "releases": garbage.releases,
        "records": sorted(garbage.records),
        "parts": sorted(garbage.parts),
    }
    items = views.garbage_items(garbage)
    counts = ", ".join(f"{len(places)} {kind}" for kind, places in found.items())
    lines = [
        *views.garbage_text(items),
        *(f"Leaving '{name}' alone. {why}" for name, why in garbage.left_alone.items()),
        f"{'Would remove' if dry_run else 'Removed'} {counts}: {show_size(garbage.size)}.",
    ]
    document = {"dry_run": dry_run, **found, "bytes": garbage.size, "items": items}
    _print(as_json, {**document, "left_alone": garbage.left_alone}, lines)


def _open(store: str | None) -> "Registry":
    from enginesmith.registry import Registry
    from enginesmith.store import open_store

    return Registry(open_store(store))


def _print(as_json: bool, document: dict[str, Any], lines: Iterable[str]) -> None:
    if as_json:
        print_json(document)
    else:
        # A line break in stored text must not pass for another row.
        print(printable("\n".join(line.replace("\n", "\\n") for line in lines)))
