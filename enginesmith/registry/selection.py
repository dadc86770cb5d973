"""From what a person typed to the releases it means."""

from enginesmith.errors import InputError
from enginesmith.machine import BackendName
from enginesmith.registry.catalog import Catalog, Release
from enginesmith.registry.references import ReleaseReference, short
from enginesmith.registry.registry import Registry


def select(
    registry: Registry,
    text: str,
    gpu: str | None = None,
    version: str | None = None,
    backend: BackendName | None = None,
    variant: str | None = None,
) -> tuple[Catalog, list[Release]]:
    """Return the releases that a reference and its options mean, and their catalog.

    A variant that the recipe no longer has is meant only when it is named.
    """
    reference = ReleaseReference.parse(text, variant)
    catalog = registry.existing_catalog(reference.name)
    candidates = catalog.candidates(reference)
    chosen = [
        release
        for release in candidates
        if (gpu is None or gpu.lower() == release.target.gpu.lower())
        and version in (None, release.target.version)
        and release.target.has_backend(backend)
        and (variant or not catalog.is_replaced(reference.selector, release))
    ]
    if not chosen:
        raise InputError(f"{reference} has no such target. It has:{_listed(candidates)}")
    return catalog, chosen


def select_one(
    registry: Registry,
    text: str,
    gpu: str | None,
    version: str | None,
    backend: BackendName | None = None,
    variant: str | None = None,
) -> tuple[Catalog, Release]:
    """Return the one release that is meant, or refuse with those that there are."""
    catalog, chosen = select(registry, text, gpu, version, backend, variant)
    if len(chosen) > 1:
        raise _ambiguous(text, chosen)
    return catalog, chosen[0]


def select_variants(
    registry: Registry,
    text: str,
    gpu: str | None,
    version: str | None,
    backend: BackendName | None,
    variant: str | None,
) -> tuple[Catalog, list[Release]]:
    """Return the one release that is meant, or one of each variant."""
    catalog, chosen = select(registry, text, gpu, version, backend, variant)
    if len(chosen) > 1 and len({release.variant for release in chosen} - {None}) < len(chosen):
        raise _ambiguous(text, chosen)
    return catalog, chosen


def moved_last(catalog: Catalog, channel: str, releases: list[Release]) -> list[Release]:
    """Of a channel's releases, return those that its last change brought, for a rollback."""
    arrivals = {pointer.release: pointer.arrival for pointer in catalog.pointers(channel)}
    last = max((arrivals[release.id] for release in releases), key=lambda move: move.at)
    together = [
        release
        for release in releases
        if (move := arrivals[release.id]) == last or (last.group and move.group == last.group)
    ]
    can_go_back = {p.release for p in catalog.pointers(channel) if catalog.rollback_target(p)}
    return [release for release in together if release.id in can_go_back] or together


def select_all(registry: Registry, text: str) -> list[tuple[str, str]]:
    """Names and ids: a reference's releases or, for a bare name, all that are not revoked."""
    if "@" in text:
        reference = ReleaseReference.parse(text)
        chosen = registry.existing_catalog(reference.name).candidates(reference)
        return [(reference.name, release.id) for release in chosen]
    releases = registry.existing_catalog(text).releases
    return [(text, release.id) for release in releases if not release.revoked]


def _ambiguous(text: str, releases: list[Release]) -> InputError:
    if len({release.variant for release in releases}) > 1:
        how = "variants. Choose with --variant, --gpu"
    else:
        how = "targets. Choose with --gpu"
    return InputError(
        f"{text} has several {how}, --toolchain-version or --backend:{_listed(releases)}"
    )


def _listed(releases: list[Release]) -> str:
    return "".join(f"\n  {short(release.id)}  {release.label}" for release in releases)
