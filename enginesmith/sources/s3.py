"""Sources under an S3 prefix."""

from functools import cached_property
from pathlib import Path
from typing import Any

from boto3.exceptions import RetriesExceededError
from boto3.s3.transfer import TransferConfig

from enginesmith.errors import InputError, TransientError
from enginesmith.hashing import key_of
from enginesmith.sources.digests import sha256_of
from enginesmith.sources.origin import Entry, Listing, Origin
from enginesmith.store import StageOutput
from enginesmith.store.locations import split_url
from enginesmith.store.s3 import s3_client, s3_errors


class S3Origin(Origin):
    @cached_property
    def _client(self) -> Any:
        return s3_client()

    @cached_property
    def _bucket_and_root(self) -> tuple[str, str]:
        return split_url(self.reference.location)

    def listing(self) -> Listing:
        bucket, root = self._bucket_and_root
        files = {}
        with s3_errors(str(self.reference)):
            for prefix in self.folders:
                pages = self._client.get_paginator("list_objects_v2").paginate(
                    Bucket=bucket, Prefix=root + prefix, Delimiter="/"
                )
                for item in (item for page in pages for item in page.get("Contents", [])):
                    stamp = key_of([bucket, item["Key"], item["ETag"], item["Size"]])
                    files[item["Key"].removeprefix(root)] = Entry(size=item["Size"], stamp=stamp)
        if not files:
            raise InputError(f"There is nothing under {self.reference}. Check the prefix.")
        return Listing(files=files)

    def file(self, path: str, entry: Entry) -> Path:
        bucket, root = self._bucket_and_root
        config = TransferConfig(multipart_chunksize=64 << 20, preferred_transfer_client="classic")

        def download(destination: Path) -> None:
            with s3_errors(f"{self.reference.location}/{path}"):
                try:
                    self._client.download_file(bucket, root + path, str(destination), Config=config)
                except RetriesExceededError as error:
                    raise ConnectionError(str(error)) from None
            if self.listing().files.get(path, entry).stamp != entry.stamp:
                raise TransientError(f"s3://{bucket}/{root}{path} changed during the run.")

        return self.download_once(path, entry, download)

    def sha256(self, path: str, entry: Entry, *, read: bool) -> str | None:
        """S3 lists none, so the store remembers it for every worker after one download."""
        assert self.store is not None
        if memo := self.store.lookup("memo", entry.stamp):
            return str(memo.meta["sha256"])
        if not read:
            return None
        digest = sha256_of(self.file(path, entry))
        self.store.put("memo", entry.stamp, None, StageOutput(meta={"sha256": digest}))
        return digest
