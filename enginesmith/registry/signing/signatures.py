"""A release's stored signatures, and whether a trusted key made one of them.

A signature lists manifest.json, whose SHA-256 is the release's id. The manifest holds the name, the
target and the digest of every file. So a release is judged before any of it is downloaded, and
the check that every fetch makes of its files needs no second hash.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from enginesmith.errors import InputError, IntegrityError
from enginesmith.registry.manifest import MANIFEST_FILE, Manifest
from enginesmith.registry.reconcile import read_if_there
from enginesmith.registry.references import short
from enginesmith.registry.signing.bundle import Bundle, signed_digests
from enginesmith.store import layout
from enginesmith.store.backend import Backend
from enginesmith.store.documents import Document, NewerFormatError

if TYPE_CHECKING:
    from enginesmith.registry.signing.keys import PublicKey

KeySource = str | os.PathLike[str]
"""A PEM file, or PEM text."""


class SignatureError(IntegrityError):
    """No trusted key has signed the release."""


class Signatures(Document):
    """The signatures of one release, by the fingerprint of their key, with the newest last."""

    bundles: dict[str, Bundle] = {}


class Signature(NamedTuple):
    """The bundle that goes into DEST, and the fingerprint of the trusted key that made it."""

    bundle: Bundle | None
    signed_by: str | None


def trusted_keys(given: KeySource | Sequence[KeySource] | None) -> list["PublicKey"]:
    """Load these keys or, for None, those of ENGINESMITH_PUBLIC_KEY, which may be unset."""
    if given is None:
        if not (setting := os.environ.get("ENGINESMITH_PUBLIC_KEY")):
            return []
        given = [setting] if "-----BEGIN " in setting else setting.split(os.pathsep)
    sources = [given] if isinstance(given, str | os.PathLike) else given
    if not sources:
        raise InputError("The list of public keys is empty, so no release could be trusted.")
    # Only a fetch that has a key pays for importing cryptography.
    from enginesmith.registry.signing.keys import load_public_keys

    return load_public_keys(os.fspath(source) for source in sources)


def read_signatures(backend: Backend, manifest: Manifest) -> Signatures:
    """Return what the store holds, unchecked. Raises IntegrityError if its file is damaged."""
    key = layout.signatures(manifest.name, manifest.id)
    blob = read_if_there(backend, key)
    return Signatures.decode(blob.data, f"{backend.location}/{key}") if blob else Signatures()


def stored_signature(
    backend: Backend, manifest: Manifest, keys: Sequence["PublicKey"]
) -> Signature:
    """Choose among the store's signatures. Damage to them matters only to a reader with keys."""
    try:
        bundles = list(read_signatures(backend, manifest).bundles.values())
    except (IntegrityError, NewerFormatError) as error:
        if keys:
            raise SignatureError(f"{error} {_advice(manifest)}") from None
        bundles = []
    return choose_signature(manifest, bundles, keys)


def choose_signature(
    manifest: Manifest, bundles: Sequence[Bundle], keys: Sequence["PublicKey"]
) -> Signature:
    """Return the last bundle in which one of the keys signed this very release, or refuse it.

    Without keys, return the last bundle unchecked, so that another tool can check it.
    """
    if not keys:
        return Signature(bundles[-1] if bundles else None, None)
    problem = (
        "is signed by another key, or its signature was altered" if bundles else "is not signed"
    )
    for bundle in reversed(bundles):
        for key in keys:
            if (digests := signed_digests(bundle, key)) is None:
                continue
            if digests.get(MANIFEST_FILE) == manifest.id:
                return Signature(bundle, key.fingerprint)
            problem = "has a signature that was made for another release or another name"
    trusted = ", ".join(short(key.fingerprint) for key in keys)
    raise SignatureError(
        f"{manifest.name}@{short(manifest.id)} {problem}. Trusted keys: {trusted}. "
        + _advice(manifest)
    )


def _advice(manifest: Manifest) -> str:
    return (
        "If the release is genuine, its publisher signs it with "
        f"`enginesmith sign {manifest.name}@{short(manifest.id)}`."
    )
