"""The private key that signs releases, and the public keys that a reader trusts."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from enginesmith.errors import InputError

_HASH_OF_CURVE: dict[str, hashes.HashAlgorithm] = {
    "secp256r1": hashes.SHA256(),
    "secp384r1": hashes.SHA384(),
    "secp521r1": hashes.SHA512(),
}
_PUBLIC_PEM = re.compile(rb"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.DOTALL)
_LARGEST_PEM_BYTES = 1 << 20
_MAKE_PRIVATE = "Make one with `openssl ecparam -name prime256v1 -genkey -noout -out signing.pem`."
_MAKE_PUBLIC = "The publisher makes it with `openssl ec -in signing.pem -pubout -out signing.pub`."


@dataclass(frozen=True)
class PublicKey:
    """A key that checks signatures."""

    key: ec.EllipticCurvePublicKey

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the key's PEM text, by which a signature names its key."""
        pem = self.key.public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        return hashlib.sha256(pem).hexdigest()

    def verifies(self, signature: bytes, data: bytes) -> bool:
        """Return whether `signature` is this key's signature of `data`."""
        try:
            self.key.verify(signature, data, ec.ECDSA(_HASH_OF_CURVE[self.key.curve.name]))
        except InvalidSignature:
            return False
        return True


@dataclass(frozen=True)
class SigningKey:
    """A key that makes signatures."""

    key: ec.EllipticCurvePrivateKey

    @property
    def public(self) -> PublicKey:
        """The key that checks this one's signatures."""
        return PublicKey(self.key.public_key())

    def sign(self, data: bytes) -> bytes:
        """Return the ECDSA signature of `data`, in DER."""
        return self.key.sign(data, ec.ECDSA(_HASH_OF_CURVE[self.key.curve.name]))


def load_signing_key(source: str, where: str, password: str | None = None) -> SigningKey:
    """Read a private key from a PEM file, or from PEM text. Errors name `where`, never `source`."""
    try:
        key = serialization.load_pem_private_key(
            _read_pem(source, where), password.encode() if password else None
        )
    except TypeError:
        has = "is not encrypted. Unset" if password else "is encrypted. Set"
        raise InputError(f"The key in {where} {has} ENGINESMITH_SIGNING_KEY_PASSWORD.") from None
    except (ValueError, UnsupportedAlgorithm):
        wrong = ", or its password is wrong" if password else ""
        raise InputError(f"{where} holds no private key in PEM{wrong}. {_MAKE_PRIVATE}") from None
    if not (isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _HASH_OF_CURVE):
        raise InputError(f"{where} is not an EC key on P-256, P-384 or P-521. {_MAKE_PRIVATE}")
    return SigningKey(key)


def load_public_keys(sources: Iterable[str]) -> list[PublicKey]:
    """Read every public key in these PEM files or PEM texts. Each must hold at least one."""
    keys = []
    for source in sources:
        where = "The public key" + ("" if "-----" in source else f" {source!r}")
        pem = _read_pem(source, where)
        if b"PRIVATE KEY-----" in pem:
            raise InputError(f"{where} is a private key. Use its public key. {_MAKE_PUBLIC}")
        try:
            found = [serialization.load_pem_public_key(each) for each in _PUBLIC_PEM.findall(pem)]
        except (ValueError, UnsupportedAlgorithm):
            found = []
        if not found or len(found) != pem.count(b"-----BEGIN "):
            raise InputError(f"{where} is not a public key in PEM. {_MAKE_PUBLIC}")
        for key in found:
            if not (
                isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _HASH_OF_CURVE
            ):
                raise InputError(f"{where} is not an EC key on P-256, P-384 or P-521.")
            keys.append(PublicKey(key))
    return keys


def _read_pem(source: str, where: str) -> bytes:
    if "-----BEGIN " in source:
        return os.fsencode(source)
    try:
        with Path(os.path.expanduser(source)).open("rb") as file:  # noqa: PTH111 (never raises)
            return file.read(_LARGEST_PEM_BYTES)
    except OSError as error:
        raise InputError(f"{where} cannot be read: {error.strerror}. Name a PEM file.") from None
