"""Key pairs in PEM files, as OpenSSL writes them."""

from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from enginesmith.registry import Registry
from enginesmith.registry.signing.signer import Signer, configured_key


class KeyPair(NamedTuple):
    private: Path
    public: Path

    def sign(self, store, manifest):
        return Signer(Registry(store), configured_key(str(self.private))).sign(manifest)


def make_keys(folder, name="signing", key=None, password=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    pair = KeyPair(folder / f"{name}.pem", folder / f"{name}.pub")
    encryption = pem.BestAvailableEncryption(password) if password else pem.NoEncryption()
    pair.private.write_bytes(
        key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption)
    )
    pair.public.write_bytes(
        key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    )
    return pair
