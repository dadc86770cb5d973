"""Reading releases through to find damage, and rebuilding a lost catalog."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from enginesmith.errors import IntegrityError
from enginesmith.registry.catalog import Catalog, Release, Revocation
from enginesmith.registry.registry import Registry
from enginesmith.store import layout
from enginesmith.store.backend import Blob
from enginesmith.store.documents import update
from enginesmith.values import check_name


@dataclass(frozen=True)
class Finding:
    name: str
    release: str
    problems: list[str]


def verify(registry: Registry, releases: Iterable[tuple[str, str]]) -> Iterator[Finding]:
    """Check releases, given as name and id. What is found damaged stops being a cache hit."""
    checked: dict[str, list[str]] = {}  # releases share parts, and each is read once
    for name, release_id in releases:
        try:
            manifest = registry.manifest(name, release_id)
        except IntegrityError as error:
            yield Finding(name, release_id, [str(error)])
            continue
        parts = {manifest.prefix(part): part.files for part in manifest.parts.values()}
        for prefix in parts.keys() - checked.keys():
            checked[prefix] = registry.store.parts.verify(prefix, parts[prefix])
        yield Finding(name, release_id, [problem for key in parts for problem in checked[key]])


def repair_catalog(registry: Registry, name: str) -> bool:
    """Rebuild a damaged or deleted catalog, without its channels; return whether it needed it."""
    backend = registry.store.backend
    key = layout.catalog(check_name(name, "name"))
    if Catalog.salvage(backend.read(key), key):
        return False
    releases = []
    for entry in backend.entries(layout.manifests(name)):
        release_id = entry.key.rpartition("/")[2].removesuffix(".json")
        with suppress(IntegrityError):
            release = Release.of(registry.manifest(name, release_id))
            place = layout.revocation(name, release_id)
            blob = backend.read(place)
            revoked = Revocation.decode(blob.data, place) if blob else None
            releases.append(release.model_copy(update={"revoked": revoked}))
    if not releases:
        return False
    rebuilt = Catalog(name=name, releases=sorted(releases, key=lambda release: release.created_at))

    def replace(blob: Blob | None) -> Catalog:
        if sound := Catalog.salvage(blob, key):
            return sound
        if blob:
            backend.write(f"{key}.damaged", blob.data)
        return rebuilt

    update(backend, key, replace)
    return True
