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
) -> tuple[Catalog, list[Release]]:
    reference = ReleaseReference.parse(text)
    catalog = registry.existing_catalog(reference.name)
    candidates = catalog.candidates(reference)
    chosen = [
        release
        for release in candidates
        if (gpu is None or gpu.lower() == release.target.gpu.lower())
        and version in (None, release.target.version)
        and release.target.has_backend(backend)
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
) -> tuple[Catalog, Release]:
    catalog, chosen = select(registry, text, gpu, version, backend)
    if len(chosen) > 1:
        raise InputError(
            f"{text} has several targets. Choose with --gpu, --toolchain-version or --backend:"
            + _listed(chosen)
        )
    return catalog, chosen[0]


def select_all(registry: Registry, text: str) -> list[tuple[str, str]]:
    """Names and ids: a reference's releases or, for a bare name, all that are not revoked."""
    if "@" in text:
        catalog, chosen = select(registry, text)
        return [(catalog.name, release.id) for release in chosen]
    releases = registry.existing_catalog(text).releases
    return [(text, release.id) for release in releases if not release.revoked]


def _listed(releases: list[Release]) -> str:
    return "".join(f"\n  {short(release.id)}  {release.target}" for release in releases)
