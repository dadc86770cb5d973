"""A store in S3. It uses only the conditional writes that AWS and MinIO agree on."""

import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import AbstractContextManager, closing, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from enginesmith.errors import StageError
from enginesmith.hashing import FileDigest
from enginesmith.store.backend import (
    ABANDONED_SECONDS,
    BLOCK_BYTES,
    Backend,
    Blob,
    ConflictError,
    Entry,
    MissingError,
)
from enginesmith.store.multipart import Uploader
from enginesmith.store.s3 import s3_client, s3_errors, split_url
from enginesmith.store.threads import retrying

_DELETES_PER_REQUEST = 1000


class BucketBackend(Backend):
    def __init__(self, url: str) -> None:
        self._bucket, self._prefix = split_url(url)
        self.location = f"s3://{self._bucket}/{self._prefix}".rstrip("/")
        self._offset: float | None = None
        self._client = s3_client()
        self._client.meta.events.register("after-call.s3", self._note_clock)

    def read(self, key: str) -> Blob | None:
        with suppress(MissingError):
            with self._errors(key):
                response = self._client.get_object(**self._at(key))
            # botocore retries a request, but not a body that is cut off.
            for attempt in retrying():
                with attempt, self._errors(key):
                    if attempt.retry_state.attempt_number > 1:
                        response = self._client.get_object(**self._at(key))
                    data = response["Body"].read()
            return Blob(data, response["ETag"], response["LastModified"].timestamp())
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._errors(key):
            self._client.put_object(**self._at(key), Body=data)

    def swap(self, key: str, data: bytes, version: str | None) -> str:
        condition: dict[str, Any] = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            with self._errors(key):
                return self._client.put_object(**self._at(key), Body=data, **condition)["ETag"]
        except (ConflictError, MissingError):
            # When the answer to a write is lost, its retry conflicts with the write itself.
            if (current := self.read(key)) and current.data == data:
                return current.version
            raise ConflictError(key) from None

    def entries(self, prefix: str) -> list[Entry]:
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
                self._client.delete_object(Bucket=self._bucket, Key=full[0])
            return
        for start in range(0, len(full), _DELETES_PER_REQUEST):
            batch = full[start : start + _DELETES_PER_REQUEST]
            with self._errors(""):
                response = self._client.delete_objects(
                    Bucket=self._bucket, Delete={"Objects": [{"Key": key} for key in batch]}
                )
            for failure in response.get("Errors", []):
                raise StageError(f"Cannot delete {failure['Key']}: {failure['Message']}")

    def stream(self, key: str, offset: int, length: int) -> Generator[memoryview, None, None]:
        with self._errors(key):
            span = f"bytes={offset}-{offset + length - 1}"
            response = self._client.get_object(**self._at(key), Range=span)
            with closing(response["Body"]) as body:
                if response["ContentLength"] != length:
                    raise MissingError(f"{self.location}/{key} is cut short.")
                yield from map(memoryview, body.iter_chunks(BLOCK_BYTES))

    def upload(
        self, prefix: str, files: Mapping[str, Path], expected: Mapping[str, FileDigest]
    ) -> dict[str, FileDigest]:
        return Uploader(self._client, self._bucket).upload(self._prefix + prefix, files, expected)

    def copy(self, source: str, destination: str, size: int) -> None:
        uploader = Uploader(self._client, self._bucket)
        uploader.copy(self._prefix + source, self._prefix + destination, size)

    def drop_abandoned_uploads(self) -> None:
        paginator = self._client.get_paginator("list_multipart_uploads")
        with self._errors(""):
            pages = paginator.paginate(Bucket=self._bucket, Prefix=self._prefix)
            uploads = [upload for page in pages for upload in page.get("Uploads", [])]
        for upload in uploads:
            if self.now() - upload["Initiated"].timestamp() > ABANDONED_SECONDS:
                with self._errors(""), suppress(self._client.exceptions.NoSuchUpload):
                    self._client.abort_multipart_upload(
                        Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def clock_offset(self) -> float:
        if self._offset is None:
            self.read("clock")  # any answer carries the time
        return self._offset or 0

    def _note_clock(self, http_response: Any, **_: Any) -> None:
        with suppress(KeyError, ValueError):
            stated = parsedate_to_datetime(http_response.headers["Date"])
            self._offset = stated.timestamp() + 0.5 - time.time()

    def _list(self, prefix: str, field: str, **options: Any) -> list[Any]:
        paginator = self._client.get_paginator("list_objects_v2")
        pages: Any = paginator.paginate(
            Bucket=self._bucket, Prefix=self._prefix + prefix, **options
        )
        with self._errors(prefix):
            return [item for page in pages for item in page.get(field, [])]

    def _at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _errors(self, key: str) -> AbstractContextManager[None]:
        return s3_errors(f"{self.location}/{key}")
