"""Finding damage in releases and catalogs, and repairing a catalog."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from enginesmith.errors import IntegrityError
from enginesmith.registry.catalog import Catalog, Revocation
from enginesmith.registry.reconcile import read_copy, reconcile
from enginesmith.registry.references import short
from enginesmith.registry.registry import Registry
from enginesmith.registry.signing.signatures import choose_signature, read_signatures
from enginesmith.store import layout
from enginesmith.store.backend import Blob
from enginesmith.store.documents import NewerFormatError, update
from enginesmith.values import check_name

if TYPE_CHECKING:
    from enginesmith.registry.signing.keys import PublicKey


@dataclass(frozen=True)
class CheckedRelease:
    """A release that was read through, and what is wrong with it."""

    name: str
    release: str
    problems: list[str]


def verify(
    registry: Registry, releases: Iterable[tuple[str, str]], keys: Sequence["PublicKey"] = ()
) -> Iterator[CheckedRelease]:
    """Check releases, given as name and id. What is found damaged stops being a cache hit.

    With `keys`, a release that none of them has signed is a problem too.
    """
    checked: dict[str, list[str]] = {}  # releases share parts, and each is read once
    for name, release_id in releases:
        try:
            manifest = registry.manifest(name, release_id)
        except IntegrityError as error:
            yield CheckedRelease(name, release_id, [str(error)])
            continue
        parts = {manifest.prefix(part): part.files for part in manifest.parts.values()}
        for prefix in parts.keys() - checked.keys():
            checked[prefix] = registry.store.parts.verify(prefix, parts[prefix])
        problems = [found for prefix in parts for found in checked[prefix]]
        try:
            bundles = read_signatures(registry.backend, manifest).bundles
            choose_signature(manifest, list(bundles.values()), keys)
        except IntegrityError as error:
            problems.append(str(error))
        yield CheckedRelease(name, release_id, problems)


def catalog_problems(registry: Registry, name: str) -> list[str]:
    """How the name's catalog disagrees with its manifests and revocations, if it does."""
    try:
        found = registry.reconciled(name)
    except (IntegrityError, NewerFormatError) as error:
        return [str(error)]
    registry.reported.add(name)
    problems = [registry.describe_staleness(found)] if found.lacked else []
    problems += [
        f"{registry.backend.location}/{key} is damaged, and no catalog lists it. Restore it, or "
        "delete it to give its release up."
        for key in found.unreadable
    ]
    problems += [
        f"The revocation of {short(release.id)} has lost its file. Run `enginesmith verify {name} "
        "--repair`."
        for release in found.catalog.releases
        if release.revoked and found.manifests and release.id not in found.revocations
    ]
    return problems


def repair_catalog(registry: Registry, name: str) -> list[str]:
    """Make the name's catalog, its copy and its revocations agree. Say what that took."""
    backend = registry.backend
    key = layout.catalog(check_name(name, "name"))
    if not (
        backend.read(key) or read_copy(backend, name) or backend.entries(layout.manifests(name))
    ):
        return []
    registry.store.prepare()
    done: list[str] = []

    def repaired(blob: Blob | None) -> Catalog:
        stored = Catalog.salvage(blob, key)
        if stored and stored.name != name:
            stored = None
        if blob and not stored:
            backend.write(f"{key}.damaged", blob.data)
        found = reconcile(backend, stored or Catalog(name=name))
        catalog = found.catalog
        if stored:
            done[:] = [f"Restored {each}." for each in found.lacked]
        elif found.copy:
            done[:] = ["Rebuilt the catalog, with its channels."]
        else:
            done[:] = ["Rebuilt the catalog. Its channels are lost: promote to each."]
        on_channels = catalog.channels_at()
        for release in catalog.releases[:]:
            if not (release.id in found.manifests or release.id in on_channels or release.revoked):
                catalog.releases.remove(release)
                done.append(f"Dropped {short(release.id)}, whose manifest is gone.")
        return catalog

    catalog = update(backend, key, repaired)
    registry.copy_catalog(catalog)
    for release in catalog.releases:
        place = layout.revocation(name, release.id)
        if release.revoked and not Revocation.salvage(backend.read(place), place):
            backend.write(place, release.revoked.encode())
            done.append(f"Wrote the revocation of {short(release.id)} again.")
    return done
