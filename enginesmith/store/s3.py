"""An S3 client set up by the usual AWS settings, and its errors turned into ours."""

import http.client
import re
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import boto3.session
import botocore.loaders
import botocore.session
import urllib3.exceptions
from botocore import exceptions
from botocore.config import Config

from enginesmith.errors import EnginesmithError, InputError, StageError, TransientError
from enginesmith.redaction import redact
from enginesmith.store.backend import THREADS, AccessError, ConflictError, MissingError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# Parsing S3's description is most of the cost of a client, so clients share it.
_LOADER = botocore.loaders.create_loader()
_CREATING = threading.Lock()
_URL = re.compile(r"s3://([A-Za-z0-9._-]{3,255})(?:/(.*))?")
_CONFLICTS = {"PreconditionFailed", "ConditionalRequestConflict"}
_MISSING = {"NoSuchKey", "404", "InvalidRange"}
_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"}
_PASSING = {"RequestTimeout", "BadDigest", "IncompleteBody", "NoSuchUpload", "SlowDown"}
_BAD_SETTINGS = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "InvalidBucketName": "Correct the bucket's name.",
    "InvalidAccessKeyId": "Check AWS_ACCESS_KEY_ID or AWS_PROFILE.",
    "SignatureDoesNotMatch": "Check AWS_SECRET_ACCESS_KEY.",
    "ExpiredToken": "Renew the credentials.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "NotImplemented": "The server must support conditional writes (If-Match, If-None-Match).",
}
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    ssl.SSLError,
    ConnectionError,
    TimeoutError,
)


def split_url(url: str) -> tuple[str, str]:
    """The bucket, and a prefix that is empty or ends in `/`."""
    match = _URL.fullmatch(url)
    words = [word for word in (match[2] or "").split("/") if word] if match else []
    if not match or {".", ".."} & set(words):
        raise InputError(f"{redact(url)!r} is not an S3 location. Write s3://bucket/prefix.")
    return match[1], "".join(f"{word}/" for word in words)


def s3_client() -> "S3Client":
    config = Config(
        connect_timeout=5,
        read_timeout=30,
        retries={"mode": "standard"},
        max_pool_connections=4 * THREADS,
        tcp_keepalive=True,
        # Uploads carry a CRC made from the same read as their digest; downloads have the digest.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    try:
        session = botocore.session.get_session()
        session.register_component("data_loader", _LOADER)
        with _CREATING:
            return boto3.session.Session(botocore_session=session).client("s3", config=config)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise InputError(f"The AWS settings are not usable: {redact(str(error))}") from None


@contextmanager
def s3_errors(url: str) -> Iterator[None]:
    """Raise what went wrong with `url` as one of our errors."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _from_response(error, url) from None
    except _NETWORK_ERRORS as error:
        raise TransientError(
            f"Cannot reach {url}: {redact(str(error))}. Check the network and AWS_ENDPOINT_URL."
        ) from None
    except exceptions.BotoCoreError as error:
        raise InputError(
            f"Cannot use {url}: {redact(str(error))}. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        ) from None


def _from_response(error: exceptions.ClientError, url: str) -> EnginesmithError | ConflictError:
    details = error.response.get("Error", {})
    code = details.get("Code", "")
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    said = redact(f"{url}: S3 answered {code or status} ({details.get('Message') or status}).")
    if code in _CONFLICTS:
        return ConflictError(url)
    if code in _MISSING:
        return MissingError(f"{url} is missing or cut short.")
    if code in _BAD_SETTINGS:
        return InputError(f"{said} {_BAD_SETTINGS[code]}")
    if code in _FULL:
        return StageError(f"{said} Free some space, with `enginesmith gc`, and run again.")
    if status in (401, 403):
        return AccessError(f"{said} Check the name, and that these credentials are granted it.")
    if status >= 500 or status == 429 or code in _PASSING:
        return TransientError(f"{said} Try again later.")
    return StageError(said)
