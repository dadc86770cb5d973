"""One signature: a Sigstore bundle, whose signed statement lists each file with its SHA-256."""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from enginesmith.registry.manifest import RECEIPT_FILE, SIGNATURE_FILE, TRITON_FOLDER

if TYPE_CHECKING:
    from enginesmith.registry.signing.keys import PublicKey, SigningKey

Bundle = dict[str, Any]

_MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"
_MADE_BY_FETCH = [RECEIPT_FILE, SIGNATURE_FILE, TRITON_FOLDER]


def make_bundle(name: str, digests: Mapping[str, str], key: "SigningKey") -> Bundle:
    """Sign files, which are given as the SHA-256 of each path."""
    paths = sorted(digests, key=lambda path: path.split("/"))
    root = hashlib.sha256(b"".join(bytes.fromhex(digests[path]) for path in paths))
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": root.hexdigest()}}],
        "predicateType": _PREDICATE_TYPE,
        "predicate": {
            "serialization": {
                "method": "files",
                "hash_type": "sha256",
                "allow_symlinks": False,
                "ignore_paths": _MADE_BY_FETCH,
            },
            "resources": [{"name": p, "algorithm": "sha256", "digest": digests[p]} for p in paths],
        },
    }
    payload = json.dumps(statement).encode()
    signature = b64encode(key.sign(_signed_bytes(payload))).decode()
    return {
        "mediaType": _MEDIA_TYPE,
        "verificationMaterial": {"publicKey": {"hint": key.public.fingerprint}, "tlogEntries": []},
        "dsseEnvelope": {
            "payload": b64encode(payload).decode(),
            "payloadType": _PAYLOAD_TYPE,
            "signatures": [{"sig": signature, "keyid": ""}],
        },
    }


def signed_digests(bundle: Bundle, key: "PublicKey") -> dict[str, str] | None:
    """Return the SHA-256 of each path that the bundle lists, or None unless `key` signed it."""
    try:
        envelope = bundle["dsseEnvelope"]
        payload = b64decode(envelope["payload"], validate=True)
        signature = b64decode(envelope["signatures"][0]["sig"], validate=True)
        if envelope["payloadType"] != _PAYLOAD_TYPE:
            return None
        if not key.verifies(signature, _signed_bytes(payload)):
            return None
        statement = json.loads(payload)
        if statement["predicateType"] != _PREDICATE_TYPE:
            return None
        return {each["name"]: each["digest"] for each in statement["predicate"]["resources"]}
    except (LookupError, TypeError, ValueError):  # anyone who can write to the store wrote this
        return None


def _signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    kind = _PAYLOAD_TYPE.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
