"""A store in S3. It uses only the conditional writes that AWS and MinIO agree on."""

import threading
from collections.abc import Generator, Iterable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginesmith.errors import StageError
from enginesmith.hashing import FileDigest
from enginesmith.redaction import redact
from enginesmith.store.backend import (
    ABANDONED_SECONDS,
    BLOCK_BYTES,
    AccessError,
    Backend,
    Blob,
    ConflictError,
    Entry,
    MissingError,
)
from enginesmith.store.native import NativeClient, UnansweredError, plain_route
from enginesmith.store.threads import retrying

if TYPE_CHECKING:
    from enginesmith.store.s3 import Bucket

_DELETES_PER_REQUEST = 1000
_NATIVE_FROM_BYTES = 4 << 20  # less than this is not worth starting a second client for


class BucketBackend(Backend):
    """A prefix of a bucket. Large reads try the native client first, and botocore does the rest."""

    def __init__(self, name: str, prefix: str, *, only_reads: bool = False) -> None:
        self._name, self._prefix = name, prefix
        self.location = f"s3://{name}/{prefix}".rstrip("/")
        self._quotes_etags = True
        self._native: NativeClient | None = None
        self._making_native = threading.Lock()
        if only_reads and (route := plain_route(name)):
            with suppress(UnansweredError):
                self._native = NativeClient(route)
        endpoint = (
            self._native.route.endpoint if self._native else self._bucket.client.meta.endpoint_url
        )
        self.address = redact(f"{endpoint}/{name}/{prefix}")

    @cached_property
    def _bucket(self) -> "Bucket":
        from enginesmith.store.s3 import Bucket

        return Bucket(self._name)

    @property
    def _only_native(self) -> NativeClient | None:
        """The native client, for as long as botocore has not been needed."""
        return None if "_bucket" in vars(self) else self._native

    def read(self, key: str) -> Blob | None:
        if native := self._only_native:
            with suppress(UnansweredError):
                return native.read(self._prefix + key)
        with suppress(MissingError):
            with self._errors(key):
                response = self._bucket.client.get_object(**self._at(key))
            # botocore retries a request, but not a body that is cut off.
            for attempt in retrying():
                with attempt, self._errors(key):
                    if attempt.retry_state.attempt_number > 1:
                        response = self._bucket.client.get_object(**self._at(key))
                    data = response["Body"].read()
            return Blob(data, response["ETag"], response["LastModified"].timestamp())
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._errors(key):
            self._bucket.client.put_object(**self._at(key), Body=data)

    def swap(self, key: str, data: bytes, version: str | None) -> str:
        # Ceph, and services built on it, match an ETag only without its quotes.
        for quoted in (self._quotes_etags, not self._quotes_etags):
            with suppress(ConflictError, MissingError), self._errors(key):
                condition: dict[str, Any] = (
                    {"IfMatch": version if quoted else version.strip('"')}
                    if version
                    else {"IfNoneMatch": "*"}
                )
                written = self._bucket.client.put_object(**self._at(key), Body=data, **condition)
                self._quotes_etags = quoted
                return written["ETag"]
            current = self.read(key)
            # When the answer to a write is lost, its retry conflicts with the write itself.
            if current and current.data == data:
                return current.version
            if current is None or current.version != version:
                break
        raise ConflictError(key)

    def entries(self, prefix: str) -> list[Entry]:
        if native := self._only_native:
            with suppress(UnansweredError):
                found = native.entries(self._prefix + prefix)
                return [replace(e, key=e.key.removeprefix(self._prefix)) for e in found]
        return [
            Entry(
                item["Key"].removeprefix(self._prefix),
                item["Size"],
                item["LastModified"].timestamp(),
                item["ETag"],
            )
            for item in self._list(prefix, "Contents")
            if not item["Key"].endswith("/")
        ]

    def folders(self, prefix: str) -> list[str]:
        found = self._list(prefix, "CommonPrefixes", Delimiter="/")
        return sorted(item["Prefix"].split("/")[-2] for item in found)

    def delete(self, keys: Iterable[str]) -> None:
        full = [self._prefix + key for key in keys]
        if len(full) == 1:
            with self._errors(""):
                self._bucket.client.delete_object(Bucket=self._bucket.name, Key=full[0])
            return
        for start in range(0, len(full), _DELETES_PER_REQUEST):
            batch = full[start : start + _DELETES_PER_REQUEST]
            with self._errors(""):
                response = self._bucket.client.delete_objects(
                    Bucket=self._bucket.name, Delete={"Objects": [{"Key": key} for key in batch]}
                )
            for failure in response.get("Errors", []):
                raise StageError(f"Cannot delete {failure['Key']}: {failure['Message']}")

    def stream(self, key: str, offset: int, length: int) -> Generator[memoryview, None, None]:
        with suppress(UnansweredError, AccessError):
            if native := self._only_native or self._native_for(key, length):
                for block in native.stream(self._prefix + key, offset, length):
                    offset, length = offset + len(block), length - len(block)
                    yield block
        if not length:
            return
        with self._errors(key):
            span = f"bytes={offset}-{offset + length - 1}"
            response = self._bucket.client.get_object(**self._at(key), Range=span)
            with closing(response["Body"]) as body:
                if response["ContentLength"] != length:
                    raise MissingError(f"{self.location}/{key} is cut short.")
                for data in body.iter_chunks(BLOCK_BYTES):
                    yield memoryview(data)

    def upload(
        self, prefix: str, files: Mapping[str, Path], expected: Mapping[str, FileDigest]
    ) -> dict[str, FileDigest]:
        from enginesmith.store.multipart import Uploader

        return Uploader(self._bucket).upload(self._prefix + prefix, files, expected)

    def copy(self, source: str, destination: str, size: int) -> None:
        from enginesmith.store.multipart import Uploader

        uploader = Uploader(self._bucket)
        uploader.copy(self._prefix + source, self._prefix + destination, size)

    def drop_abandoned_uploads(self) -> None:
        paginator = self._bucket.client.get_paginator("list_multipart_uploads")
        with self._errors(""):
            pages = paginator.paginate(Bucket=self._bucket.name, Prefix=self._prefix)
            uploads = [upload for page in pages for upload in page.get("Uploads", [])]
        for upload in uploads:
            if self.now() - upload["Initiated"].timestamp() > ABANDONED_SECONDS:
                with self._errors(""), suppress(self._bucket.client.exceptions.NoSuchUpload):
                    self._bucket.client.abort_multipart_upload(
                        Bucket=self._bucket.name, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def clock_offset(self) -> float:
        if self._bucket.clock_offset is None:
            self.read("clock")  # any answer carries the time
        return self._bucket.clock_offset or 0

    def _native_for(self, key: str, length: int) -> NativeClient | None:
        """A native client with botocore's current credentials, if it should read this much."""
        with self._errors(key):
            route = self._bucket.route() if length >= _NATIVE_FROM_BYTES else None
        if route is None:
            return None
        with self._making_native:
            if not (self._native and self._native.route == route):
                self._native = NativeClient(route)
            return self._native

    def _list(self, prefix: str, field: str, **options: Any) -> list[Any]:
        paginator = self._bucket.client.get_paginator("list_objects_v2")
        pages: Any = paginator.paginate(
            Bucket=self._bucket.name, Prefix=self._prefix + prefix, **options
        )
        with self._errors(prefix):
            return [item for page in pages for item in page.get(field, [])]

    def _at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket.name, "Key": self._prefix + key}

    def _errors(self, key: str) -> AbstractContextManager[None]:
        return self._bucket.errors(self._prefix + key)
