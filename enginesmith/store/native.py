"""Reading from S3 with obstore, whose HTTP and TLS run outside Python.

botocore stays the authority on AWS settings and on errors. This client goes only where botocore
would go directly, and whatever it fails to read is asked for again through botocore.
"""

import logging
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from enginesmith.store.backend import AccessError, Blob, Entry

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config

log = logging.getLogger(__name__)

CONNECT_SECONDS, READ_SECONDS = 5, 30
_BLOCK_BYTES = 256 << 10
_PLAIN_SETTINGS = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"}
_ALSO_PLAIN = {
    "AWS_SESSION_TOKEN",
    "AWS_DEFAULT_REGION",
    "AWS_CA_BUNDLE",
    "AWS_EC2_METADATA_DISABLED",
}
_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")


class UnansweredError(Exception):
    """The native client got no answer that it understands."""


@dataclass(frozen=True)
class Route:
    """Where a bucket's requests go, and how they are signed."""

    bucket: str
    endpoint: str
    region: str
    bucket_in_host: bool
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(repr=False)


def is_direct(endpoint: str, ca_bundle: str | None) -> bool:
    """Whether botocore would reach this address with neither a proxy nor a CA bundle."""
    address = urlsplit(endpoint)
    # obstore could only add a bundle to the system's authorities, where botocore trusts it alone.
    if address.scheme == "https" and (ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE")):
        return False
    if not any(name.lower() == f"{address.scheme}_proxy" for name in os.environ):
        return True
    from urllib.request import proxy_bypass  # slow to import

    return bool(proxy_bypass(address.netloc))


def plain_route(bucket: str) -> Route | None:
    """Return the route if the AWS settings are only keys and an endpoint, in the environment.

    They then need no resolving, and importing botocore is half of a fetch's start-up.
    """
    given = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    if not (
        _PLAIN_SETTINGS <= given.keys() <= _PLAIN_SETTINGS | _ALSO_PLAIN and all(given.values())
    ):
        return None
    endpoint = given["AWS_ENDPOINT_URL"].rstrip("/")
    if not re.fullmatch(r"https?://[A-Za-z0-9.-]+(:\d{1,5})?", endpoint):
        return None
    if not is_direct(endpoint, given.get("AWS_CA_BUNDLE")):
        return None
    if os.path.exists(os.path.expanduser(Path("~/.aws"))):  # noqa: PTH110, PTH111 (never raise)
        return None
    return Route(
        bucket,
        endpoint,
        given.get("AWS_DEFAULT_REGION", "us-east-1"),
        False,
        given["AWS_ACCESS_KEY_ID"],
        given["AWS_SECRET_ACCESS_KEY"],
        given.get("AWS_SESSION_TOKEN"),
    )


class NativeClient:
    """Reads one bucket by one route. Keys are whole, with the store's prefix."""

    def __init__(self, route: Route) -> None:
        from obstore.store import S3Store

        self.route = route
        config: S3Config = {
            "endpoint": route.endpoint,
            "region": route.region,
            "virtual_hosted_style_request": route.bucket_in_host,
            "access_key_id": route.access_key,
            "secret_access_key": route.secret_key,
        }
        if route.token:
            config["session_token"] = route.token
        options: ClientConfig = {
            "allow_http": route.endpoint.startswith("http:"),
            "allow_invalid_certificates": False,
            "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
            "read_timeout": timedelta(seconds=READ_SECONDS),
            "timeout": timedelta(days=1),  # a slow link may take its time, as long as it moves
            # The only way to keep obstore from following ALL_PROXY, which botocore ignores.
            "proxy_url": route.endpoint,
            "proxy_excludes": urlsplit(route.endpoint).hostname or "",
        }
        with self._errors(""):
            self._store = S3Store(
                route.bucket, config=config, client_options=options, retry_config={"max_retries": 0}
            )

    def read(self, key: str) -> Blob | None:
        """Return a small object, or None if S3 says that there is none."""
        with self._errors(key, absent_is_fine=True):
            found = self._store.get(key)
            meta = found.meta
            return Blob(
                bytes(found.bytes()), meta["e_tag"] or "", meta["last_modified"].timestamp()
            )
        return None

    def entries(self, prefix: str) -> list[Entry]:
        """Return every object under the prefix."""
        with self._errors(prefix):
            return [
                Entry(m["path"], m["size"], m["last_modified"].timestamp(), m["e_tag"] or "")
                for m in self._store.list(prefix).collect()
            ]

    def stream(self, key: str, offset: int, length: int) -> Generator[memoryview, None, None]:
        """Yield a range of an object in blocks, and never a byte beyond it."""
        with self._errors(key):
            found = self._store.get(key, options={"range": (offset, offset + length)})
            for block in found.stream(_BLOCK_BYTES):
                if (length := length - len(block)) < 0:
                    raise ValueError("more bytes came than were asked for")
                yield memoryview(block)

    @contextmanager
    def _errors(self, key: str, *, absent_is_fine: bool = False) -> Iterator[None]:
        url = f"s3://{self.route.bucket}/{key}"
        try:
            yield
        except Exception as error:  # obstore tells S3's code only in its text
            code = match[1] if (match := _ERROR_CODE.search(str(error))) else None
            if code == "NoSuchKey" and absent_is_fine:
                return
            if code == "AccessDenied":  # a reader's everyday answer, as it may not list
                raise AccessError(f"{url}: S3 answered {code}. {AccessError.ADVICE}") from None
            log.debug("Leaving %s to botocore, after %s", url, code or type(error).__name__)
            raise UnansweredError(url) from None
