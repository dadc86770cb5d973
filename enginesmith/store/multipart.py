"""Uploads to S3 that hash each chunk from the same read that sends it."""

import base64
import threading
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from blake3 import blake3
from botocore.exceptions import ClientError

from enginesmith.errors import EnginesmithError, StageError
from enginesmith.hashing import CHUNK_BYTES, FileDigest
from enginesmith.store.backend import check_unchanged
from enginesmith.store.disk import show_size
from enginesmith.store.s3 import Bucket
from enginesmith.store.threads import in_parallel, retrying

_MAX_PARTS = 10_000
_COPY_PART_BYTES = 512 << 20


@dataclass
class _File:
    path: Path
    key: str
    size: int
    expected: FileDigest | None
    upload: dict[str, Any] | None = None
    """Names the multipart upload, for a file of several chunks."""
    chunks: dict[int, str] = field(default_factory=dict)
    parts: dict[int, Any] = field(default_factory=dict)

    def digest(self) -> FileDigest:
        found = FileDigest.from_chunks(self.size, [self.chunks[i] for i in sorted(self.chunks)])
        check_unchanged(self.path, found, self.expected)
        return found


class Uploader:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._buffers = threading.local()

    def upload(
        self, prefix: str, paths: Mapping[str, Path], expected: Mapping[str, FileDigest]
    ) -> dict[str, FileDigest]:
        files = {
            name: _File(path, prefix + name, path.stat().st_size, expected.get(name))
            for name, path in paths.items()
        }
        with ExitStack() as uploads:
            for file in files.values():
                if file.size > _MAX_PARTS * CHUNK_BYTES:
                    limit = show_size(_MAX_PARTS * CHUNK_BYTES)
                    raise StageError(f"{file.path} is over {limit}. Split it over more ranks.")
                if file.size > CHUNK_BYTES:
                    multipart = self._multipart(file.key, file.parts, ChecksumAlgorithm="CRC32")
                    file.upload = uploads.enter_context(multipart)
            chunks = [
                (file, start)
                for file in files.values()
                for start in range(0, file.size or 1, CHUNK_BYTES)
            ]
            in_parallel(lambda chunk: self._send(*chunk), chunks)
            return {name: file.digest() for name, file in files.items()}

    def copy(self, source: str, destination: str, size: int) -> None:
        origin: Any = {"Bucket": self._bucket.name, "Key": source}
        if size <= _COPY_PART_BYTES:
            with self._bucket.errors(source):
                self._bucket.client.copy_object(
                    Bucket=self._bucket.name, Key=destination, CopySource=origin
                )
            return
        parts: dict[int, Any] = {}

        def copy_part(start: int) -> None:
            number = start // _COPY_PART_BYTES + 1
            span = f"bytes={start}-{min(start + _COPY_PART_BYTES, size) - 1}"
            with self._bucket.errors(source):
                response = self._bucket.client.upload_part_copy(
                    **upload, PartNumber=number, CopySource=origin, CopySourceRange=span
                )
            parts[number] = {"ETag": response["CopyPartResult"]["ETag"]}

        with self._multipart(destination, parts) as upload:
            in_parallel(copy_part, range(0, size, _COPY_PART_BYTES))

    def _send(self, file: _File, start: int) -> None:
        data: Any = self._read(file, start)
        number = start // CHUNK_BYTES + 1
        file.chunks[number] = blake3(data).hexdigest()
        if not file.upload:
            file.digest()  # wrong bytes must not land under a name that promises others
        crc = base64.b64encode(zlib.crc32(data).to_bytes(4, "big")).decode()
        for attempt in retrying():
            with attempt, self._bucket.errors(file.key):
                if file.upload:
                    response = self._bucket.client.upload_part(
                        **file.upload, PartNumber=number, Body=data, ChecksumCRC32=crc
                    )
                    file.parts[number] = {"ETag": response["ETag"], "ChecksumCRC32": crc}
                else:
                    self._bucket.client.put_object(
                        Bucket=self._bucket.name, Key=file.key, Body=data, ChecksumCRC32=crc
                    )

    def _read(self, file: _File, start: int) -> bytearray:
        length = min(CHUNK_BYTES, file.size - start)
        # Fresh pages cost more than the read, so each thread keeps its buffer.
        data: bytearray = getattr(self._buffers, "data", bytearray())
        if len(data) != length:
            data = self._buffers.data = bytearray(length)
        with file.path.open("rb") as source:
            source.seek(start)
            if source.readinto(data) != length:
                raise StageError(f"{file.path} shrank while it was being stored. Run again.")
        return data

    @contextmanager
    def _multipart(
        self, key: str, parts: dict[int, Any], **options: Any
    ) -> Iterator[dict[str, Any]]:
        """Completes with `parts` on success; otherwise aborts, as unfinished parts are billed."""
        upload: dict[str, Any] = {"Bucket": self._bucket.name, "Key": key}
        mark = {"upload": uuid.uuid4().hex}
        with self._bucket.errors(key):
            started = self._bucket.client.create_multipart_upload(
                **upload, **options, Metadata=mark
            )
        upload["UploadId"] = started["UploadId"]
        try:
            yield upload
            listed = [{"PartNumber": number, **parts[number]} for number in sorted(parts)]
            retrying()(self._complete, upload, listed, mark)
        except BaseException:
            with suppress(EnginesmithError), self._bucket.errors(key):
                self._bucket.client.abort_multipart_upload(**upload)
            raise

    def _complete(self, upload: dict[str, Any], parts: Any, mark: dict[str, str]) -> None:
        with self._bucket.errors(upload["Key"]):
            try:
                self._bucket.client.complete_multipart_upload(
                    **upload, MultipartUpload={"Parts": parts}
                )
            except ClientError:
                # When the answer to a completion is lost, its retry finds no upload.
                if not self._has_mark(upload["Key"], mark):
                    raise

    def _has_mark(self, key: str, mark: dict[str, str]) -> bool:
        with suppress(ClientError):
            found = self._bucket.client.head_object(Bucket=self._bucket.name, Key=key)["Metadata"]
            return {name.lower(): value for name, value in found.items()} == mark
        return False
