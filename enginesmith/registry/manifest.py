"""A release's manifest: its files, and everything known about how they came to be."""

import hashlib
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Self

from pydantic import AwareDatetime, PrivateAttr, model_validator

from enginesmith.errors import InputError
from enginesmith.hashing import FileDigest
from enginesmith.machine import Target
from enginesmith.store import layout
from enginesmith.store.documents import Document
from enginesmith.store.records import Files, RelativePath
from enginesmith.values import Name, Value

MANIFEST_FILE = "manifest.json"
SIGNATURE_FILE = "model.sig"
RECEIPT_FILE = ".fetched.json"
TRITON_FOLDER = "triton"
TRITON_TEMPLATE_FOLDER = "triton-template"


def format_for(variant: str | None) -> int:
    """Return the oldest format whose readers understand a release of this variant.

    They ignore fields that they do not know, so they would take one variant for another, and drop
    its name when they wrote the catalog. A newer format they refuse to read or to write.
    """
    return 2 if variant else 1


class Details(Value):
    """What the pipeline says about a release. Each stage defines the shape of its own entry."""

    target: Target
    variant: Name | None = None
    keys: dict[str, Any] = {}
    inputs: dict[str, Any] = {}
    """Per stage, what its key is made of."""
    recipe: dict[str, Any] = {}
    sources: dict[str, Any] = {}
    limits: dict[str, Any] = {}
    tokens: dict[str, Any] = {}
    adapters: dict[str, Any] = {}
    shipped: dict[str, str] | None = None
    """The origin of each adapter that a person added to the recipe. Format 1 does not say."""
    environment: dict[str, Any] = {}
    validation: dict[str, Any] = {}
    benchmark: dict[str, Any] | None = None
    timings: dict[str, dict[str, Any]] = {}
    """Per stage, `wall_seconds` and `gpu_seconds`."""
    warnings: tuple[str, ...] = ()
    records: dict[str, list[str]] = {}
    """By kind, the keys of the cache records that it rests on. gc keeps a current release's."""


class Part(Value):
    id: Name
    """Its folder under the name's parts/, so that a manifest can point nowhere else."""
    files: Files


class Manifest(Details, Document):
    name: Name
    key: str
    created_at: AwareDatetime
    created_by: str
    parts: dict[RelativePath | Literal[""], Part]
    """By the folder that each fills in a fetched release; "" is its top."""

    newest_format = 2
    _data: bytes = PrivateAttr(b"")

    @classmethod
    def decode(cls, data: bytes, where: str) -> Self:
        manifest = super().decode(data, where)
        manifest._data = data
        return manifest

    def encode(self) -> bytes:
        """A stored manifest keeps its exact bytes, also fields that this version does not know."""
        return self._data or super().encode()

    @property
    def id(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()

    @property
    def size(self) -> int:
        return sum(digest.size for _, digest in self.files().values())

    @property
    def tp_size(self) -> int | None:
        """How many ranks the engine is split over, if the manifest has its recipe."""
        return self.recipe.get("tp_size")

    @property
    def ranks(self) -> int:
        """How many GPUs it takes to run."""
        draft = self.recipe.get("draft") or {}
        return int(
            max((self.tp_size or 1) * self.recipe.get("pp_size", 1), draft.get("tp_size", 1))
        )

    def prefix(self, part: Part) -> str:
        return f"{layout.parts(self.name)}{part.id}/"

    def files(self) -> dict[str, tuple[str, FileDigest]]:
        """By path in a fetched release: each file's key in the store, and its digest."""
        return {
            f"{folder}/{name}" if folder else name: (self.prefix(part) + name, digest)
            for folder, part in self.parts.items()
            for name, digest in part.files.items()
        }

    @model_validator(mode="after")
    def _paths_do_not_collide(self) -> Self:
        paths = self.files().keys()
        if len(paths) != sum(len(part.files) for part in self.parts.values()):
            raise ValueError("two parts hold the same path")
        for path in paths:
            top = path.partition("/")[0]
            if top in (MANIFEST_FILE, SIGNATURE_FILE, TRITON_FOLDER) or top.startswith("."):
                raise ValueError(f"{top!r} is a name that fetch keeps for itself")
            if any(str(parent) in paths for parent in PurePosixPath(path).parents):
                raise ValueError(f"{path!r} lies inside another file")
        return self


def read_fetched(dest: Path) -> Manifest:
    """The manifest of a folder that `fetch` filled."""
    path = dest / MANIFEST_FILE
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{dest} is not a fetched release ({MANIFEST_FILE}: {error.strerror}). "
            "Run `enginesmith fetch NAME DEST` first."
        ) from None
    return Manifest.decode(data, str(path))
