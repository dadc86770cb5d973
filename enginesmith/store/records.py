"""What a stage left in the store."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime

from enginesmith.hashing import CHUNK_BYTES, FileDigest, key_of
from enginesmith.store import layout
from enginesmith.store.documents import Document

_UNSAFE_CHARACTER = re.compile(r"[\x00-\x1f\x7f\\]")


def check_relative(path: str) -> str:
    """Stored names become local paths, so none may lead out of its folder."""
    words = path.split("/")
    if _UNSAFE_CHARACTER.search(path) or any(word in ("", ".", "..") for word in words):
        raise ValueError(f"{path!r} is not a plain relative path")
    return path


def _check_part_prefix(prefix: str) -> str:
    if prefix and layout.part_holding(check_relative(f"{prefix}file")) != prefix:
        raise ValueError(f"{prefix!r} is not the prefix of a part")
    return prefix


def _check_digest(digest: FileDigest) -> FileDigest:
    chunks = chunks_of(digest)
    if (
        digest.size < 0
        or len(chunks) != max(1, -(-digest.size // CHUNK_BYTES))
        or digest != FileDigest.from_chunks(digest.size, chunks)
    ):
        raise ValueError("its size, chunks and digest disagree")
    return digest


RelativePath = Annotated[str, AfterValidator(check_relative)]
Files = dict[RelativePath, Annotated[FileDigest, AfterValidator(_check_digest)]]


def chunks_of(digest: FileDigest) -> list[str]:
    return list(digest.chunks or [digest.blake3])


def content_of(files: Mapping[str, FileDigest]) -> str:
    return key_of({name: [digest.size, digest.blake3] for name, digest in files.items()})


class Record(Document):
    kind: str
    key: str
    created_at: AwareDatetime
    prefix: Annotated[str, AfterValidator(_check_part_prefix)] = ""
    """Where the files lie in the store; empty when there are none."""
    files: Files = {}
    meta: dict[str, Any] = {}

    @property
    def content(self) -> str:
        """The digest of the listing: equal for equal files, wherever they lie."""
        return content_of(self.files)

    @property
    def size(self) -> int:
        return sum(digest.size for digest in self.files.values())


@dataclass(frozen=True)
class StageOutput:
    """What a stage has to say about the files it wrote."""

    meta: Mapping[str, Any] = field(default_factory=dict)
    digests: Mapping[str, FileDigest] = field(default_factory=dict)
    """By relative path, for files hashed as they were written; these are not read again."""
