"""An S3 client set up by the usual AWS settings, and its errors turned into ours."""

import base64
import hashlib
import http.client
import re
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import boto3.session
import botocore.loaders
import botocore.session
import urllib3.exceptions
from botocore import exceptions
from botocore.config import Config

from enginesmith.errors import EnginesmithError, InputError, StageError, TransientError
from enginesmith.redaction import redact
from enginesmith.store.backend import (
    THREADS,
    AccessError,
    ConflictError,
    ExpiredError,
    MissingError,
    StoreFullError,
)
from enginesmith.store.native import CONNECT_SECONDS, READ_SECONDS, Route, is_direct

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# Parsing S3's description is most of the cost of a client, so clients share it.
_LOADER = botocore.loaders.create_loader()
_CREATING = threading.Lock()
_CONFLICTS = {"PreconditionFailed", "ConditionalRequestConflict"}
_MISSING = {"NoSuchKey", "404", "InvalidRange"}
_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"}
_PASSING = {"RequestTimeout", "BadDigest", "IncompleteBody", "NoSuchUpload", "SlowDown"}
# STS and KMS throttle with status 400. botocore calls STS in the middle of a request, to renew.
_BUSY = re.compile(r"Throttl|TooManyRequests|RequestLimitExceeded|IDPCommunicationError")
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_BAD_SETTINGS = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "InvalidBucketName": "Correct the bucket's name.",
    "InvalidAccessKeyId": "Check AWS_ACCESS_KEY_ID or AWS_PROFILE.",
    "SignatureDoesNotMatch": "Check AWS_SECRET_ACCESS_KEY.",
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


def s3_client(session: botocore.session.Session | None = None) -> "S3Client":
    """Return a client that is set up by the AWS settings, which `session` then holds."""
    config = Config(
        connect_timeout=CONNECT_SECONDS,
        read_timeout=READ_SECONDS,
        retries={"mode": "standard"},
        max_pool_connections=4 * THREADS,
        tcp_keepalive=True,
        # Uploads carry a CRC made from the same read as their digest; downloads have the digest.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    try:
        session = session or botocore.session.get_session()
        session.register_component("data_loader", _LOADER)
        with _CREATING:
            return boto3.session.Session(botocore_session=session).client("s3", config=config)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise InputError(f"The AWS settings are not usable: {redact(str(error))}") from None


class Bucket:
    """A bucket and a client for it. When credentials expire, the client is made anew."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.clock_offset: float | None = None
        """How far the server's clock is ahead of this machine's, by its last answer."""
        self._last_read: tuple[str, str] | None = None
        self._connect()

    def route(self) -> Route | None:
        """Return the way that botocore's last read went, if the native client can go it too.

        Taking it from a real request covers every setting, and any redirect to another region.
        """
        if not self._last_read:
            return None
        url, region = self._last_read
        address, configured = urlsplit(url), urlsplit(self.client.meta.endpoint_url)
        in_host = address.netloc != configured.netloc and address.netloc.startswith(f"{self.name}.")
        folder = "" if in_host else address.path.partition(f"/{self.name}/")[0]
        endpoint = f"{address.scheme}://{address.netloc}{folder}"
        direct = is_direct(endpoint, self._session.get_config_variable("ca_bundle"))
        if not (direct and (credentials := self._session.get_credentials())):
            return None
        keys = credentials.get_frozen_credentials()  # renews a role that is about to expire
        access_key, secret_key = keys.access_key or "", keys.secret_key or ""
        return Route(self.name, endpoint, region, in_host, access_key, secret_key, keys.token)

    @contextmanager
    def errors(self, key: str) -> Iterator[None]:
        """Raise what went wrong with the object as one of our errors."""
        try:
            with s3_errors(f"s3://{self.name}/{key}"):
                yield
        except ExpiredError:
            # botocore renews roles itself, but never reads a credentials file twice.
            with suppress(InputError):
                self._connect()
            raise

    def _connect(self) -> None:
        session = botocore.session.get_session()
        self.client, self._session = s3_client(session), session
        self.client.meta.events.register("after-call.s3.GetObject", self._note_read)
        self.client.meta.events.register("after-call.s3", self._note_clock)
        for operation in ("PutObject", "DeleteObjects"):
            self.client.meta.events.register(f"before-call.s3.{operation}", _add_content_md5)

    def _note_read(self, http_response: Any, context: dict[str, Any], **_: Any) -> None:
        if http_response.status_code < 300:
            region = context.get("signing", {}).get("region") or self.client.meta.region_name
            self._last_read = http_response.url, region

    def _note_clock(self, http_response: Any, **_: Any) -> None:
        with suppress(KeyError, ValueError):
            stated = parsedate_to_datetime(http_response.headers["Date"])
            self.clock_offset = stated.timestamp() + 0.5 - time.time()


def _add_content_md5(params: dict[str, Any], **_: Any) -> None:
    """Object Lock wants a checksum on every put, and older servers this one on bulk deletes."""
    if "x-amz-checksum-crc32" not in params["headers"]:
        body = params["body"]
        data = body if isinstance(body, bytes) else body.getvalue()
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()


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
    except RuntimeError as error:
        if "credentials are still expired" not in str(error):  # botocore has no class for this
            raise
        raise ExpiredError(f"Cannot use {url}: {error} Renew the credentials.") from None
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
    if code in _EXPIRED:
        return ExpiredError(f"{said} Renew the credentials.")
    if code in _FULL:
        return StoreFullError(f"{said} {StoreFullError.ADVICE}")
    if status >= 500 or status == 429 or code in _PASSING or _BUSY.search(code):
        return TransientError(f"{said} Try again later.")
    if status in (401, 403):
        return AccessError(f"{said} {AccessError.ADVICE}")
    return StageError(said)
