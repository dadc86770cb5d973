"""Signing a release whose files are in the store."""

import os
from contextlib import suppress

from enginesmith.errors import IntegrityError
from enginesmith.hashing import FileDigest
from enginesmith.registry.manifest import MANIFEST_FILE, Manifest
from enginesmith.registry.registry import Registry
from enginesmith.registry.signing.bundle import make_bundle, signed_digests
from enginesmith.registry.signing.keys import SigningKey, load_signing_key
from enginesmith.registry.signing.signatures import Signatures, read_signatures
from enginesmith.store import layout
from enginesmith.store.backend import Blob
from enginesmith.store.documents import update
from enginesmith.store.threads import in_parallel
from enginesmith.store.transfer import sha256_of_stored

KEY_SETTING = "ENGINESMITH_SIGNING_KEY"
_RECENT_RELEASES = 16  # enough to reach the last release of each variant and target


def configured_key(path: str | None = None) -> SigningKey | None:
    """Load the key in `path` or else that of the setting, and return None if there is neither."""
    password = os.environ.get(f"{KEY_SETTING}_PASSWORD")
    if path is not None:
        return load_signing_key(path, "--key", password)
    setting = os.environ.get(KEY_SETTING)
    return load_signing_key(setting, KEY_SETTING, password) if setting else None


class Signer:
    """Signs a registry's releases with one key."""

    def __init__(self, registry: Registry, key: SigningKey) -> None:
        self._registry, self._backend, self._key = registry, registry.backend, key

    def has_signed(self, manifest: Manifest) -> bool:
        """Return whether the store holds this key's valid signature of the release."""
        return bool(self._signed_files(manifest))

    def sign(self, manifest: Manifest) -> bool:
        """Add this key's signature beside any others. Return False if it was there already."""
        if self.has_signed(manifest):
            return False
        store, place = self._registry.store, layout.signatures(manifest.name, manifest.id)
        fingerprint = self._key.public.fingerprint
        with store.pins():
            store.prepare()
            store.pin(layout.manifest(manifest.name, manifest.id))
            bundle = make_bundle(manifest.name, self._sha256s(manifest), self._key)

            def added(blob: Blob | None) -> Signatures:
                stored = Signatures.salvage(blob, place) or Signatures()
                return Signatures(bundles=stored.bundles | {fingerprint: bundle})

            update(self._backend, place, added)
        return True

    def _sha256s(self, manifest: Manifest) -> dict[str, str]:
        """Reads only the files that this key has not signed in a recent release of the name."""
        name, files = manifest.name, manifest.files()
        recent = self._registry.catalog(name).releases[-_RECENT_RELEASES:]
        earlier = in_parallel(lambda release: self._registry.readable(name, release.id), recent)
        known: dict[FileDigest, str] = {}
        for signed in in_parallel(self._signed_files, filter(None, earlier)):
            known |= signed
        unread = {digest: key for key, digest in files.values() if digest not in known}
        found = in_parallel(lambda d: sha256_of_stored(self._backend, unread[d], d), unread)
        known.update(zip(unread, found, strict=True))
        return {MANIFEST_FILE: manifest.id} | {path: known[d] for path, (_, d) in files.items()}

    def _signed_files(self, manifest: Manifest) -> dict[FileDigest, str]:
        """The SHA-256 of each of the release's files, if this key has signed it."""
        public = self._key.public
        with suppress(IntegrityError, KeyError):
            bundle = read_signatures(self._backend, manifest).bundles[public.fingerprint]
            signed = signed_digests(bundle, public) or {}
            if signed[MANIFEST_FILE] == manifest.id:
                return {digest: signed[path] for path, (_, digest) in manifest.files().items()}
        return {}
