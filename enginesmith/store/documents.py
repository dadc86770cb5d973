"""Versioned JSON documents, and changing one by compare-and-swap."""

import json
from collections.abc import Callable
from typing import ClassVar, Self, TypeVar

from pydantic import ValidationError
from tenacity import (
    RetryError,
    Retrying,
    retry_if_exception_type,
    stop_after_delay,
    wait_random_exponential,
)

from enginesmith.errors import InputError, IntegrityError, TransientError
from enginesmith.store.backend import Backend, Blob, ConflictError
from enginesmith.values import STORED, Value

FORMAT_VERSION = 1
_SWAP_SECONDS = 120


class NewerFormatError(InputError):
    """Written by a later enginesmith. Never treated as damage, so never overwritten."""


class Document(Value):
    format_version: int = FORMAT_VERSION

    newest_format: ClassVar[int] = FORMAT_VERSION
    """The newest format of this kind of document that this version reads."""

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1, context=STORED).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes, where: str) -> Self:
        try:
            fields = json.loads(data)
            if fields["format_version"] > cls.newest_format:
                raise NewerFormatError(
                    f"{where} has format version {fields['format_version']}, and this enginesmith "
                    f"reads up to {cls.newest_format}. Upgrade enginesmith."
                )
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))!r}: {first['msg']}"
        except (ValueError, TypeError, KeyError, RecursionError):
            problem = "it is not a JSON object with a format_version"
        raise IntegrityError(f"{where} is damaged ({problem}).")

    @classmethod
    def salvage(cls, blob: Blob | None, where: str) -> Self | None:
        """For documents that can be made again: a damaged one counts as absent."""
        try:
            return cls.decode(blob.data, where) if blob else None
        except IntegrityError:
            return None


_Document = TypeVar("_Document", bound=Document)


def update(backend: Backend, key: str, change: Callable[[Blob | None], _Document]) -> _Document:
    """Write what `change` makes of the current object, calling it again after losing a race."""

    def swap() -> _Document:
        current = backend.read(key)
        wanted = change(current)
        data = wanted.encode()
        if current is None or current.data != data:
            backend.swap(key, data, current.version if current else None)
        return wanted

    try:
        return Retrying(
            retry=retry_if_exception_type(ConflictError),
            stop=stop_after_delay(_SWAP_SECONDS),
            wait=wait_random_exponential(0.01, max=1),
        )(swap)
    except RetryError:
        raise TransientError(
            f"{backend.location}/{key} keeps changing under this write. Try again."
        ) from None
