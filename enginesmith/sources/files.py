"""A source's files on this machine."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Self

from enginesmith.errors import EnginesmithError
from enginesmith.files import read_json, read_text
from enginesmith.hashing import key_of
from enginesmith.sources import selection
from enginesmith.sources.locations import Reference
from enginesmith.sources.origin import Entry, Origin
from enginesmith.sources.source import Source, config_digest
from enginesmith.store import Store

_MAX_SMALL_FILE_BYTES = 256 << 20
_TEXT_SUFFIXES = (".json", ".jinja")
_PARALLEL_FILES = 8


def _origin(reference: Reference, store: Store | None) -> Origin:
    """Imported late: a folder should not wait for boto3 or the Hub client."""
    if reference.scheme == "folder":
        from enginesmith.sources.folder import FolderOrigin

        return FolderOrigin(reference, store)
    if reference.scheme == "hub":
        from enginesmith.sources.hub import HubOrigin

        return HubOrigin(reference, store)
    if reference.scheme == "s3":
        from enginesmith.sources.s3 import S3Origin

        return S3Origin(reference, store)
    from enginesmith.sources.uploaded import UploadedOrigin

    return UploadedOrigin(reference, store)


class SourceFiles:
    def __init__(self, source: Source, store: Store | None = None) -> None:
        self.source = source
        self.origin = _origin(source.reference, store)

    @classmethod
    def open(cls, reference: Reference, store: Store | None = None) -> Self:
        """Pin it and choose the files needed. Reads no weights."""
        listing = _origin(reference, store).listing()
        reference = replace(reference, revision=listing.revision)
        inside = PurePosixPath(reference.subfolder or "")
        offered = {p.name: str(p) for p in map(PurePosixPath, listing.files) if p.parent == inside}
        selection.check_config(reference, offered)
        origin = _origin(reference, store)

        def read(name: str) -> dict[str, object]:
            file = origin.file(offered[name], listing.files[offered[name]])
            with _renaming(file.parent, reference):
                return read_json(file)

        config = selection.CONFIG[reference.kind]
        digest = config_digest(read(config))
        weights, index = selection.weight_files(reference, offered, read)
        wanted = {config, index, *weights}
        wanted.update(selection.TOKENIZER_FILES if reference.kind == "model" else ())
        paths = {PurePosixPath(p).name: p for p in listing.files if selection.is_license(p)}
        paths |= {name: path for name, path in offered.items() if name in wanted}
        source = Source(
            reference=reference,
            license=listing.license,
            paths=paths,
            files={path: listing.files[path] for path in paths.values()},
            weights=tuple(weights),
            config_digest=digest,
        )
        return cls(source, store)

    def identify(self, *, read: bool) -> Source:
        """Hash the weights that the origin lists no hash for."""

        def hashed(name: str) -> tuple[str, Entry]:
            path, entry = self.source.paths[name], self.source.entry(name)
            sha256 = self.origin.sha256(path, entry, read=read)
            return path, entry.model_copy(update={"sha256": sha256})

        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            files = self.source.files | dict(pool.map(hashed, self.source.weights))
        self.source = self.source.model_copy(update={"files": files})
        return self.source

    def small_files(self) -> Path:
        """A snapshot of everything but the weights, its text as plain UTF-8."""
        names = sorted(set(self.source.paths) - set(self.source.weights))

        def fill(folder: Path) -> None:
            for name in names:
                file = self._file(name)
                with _renaming(file.parent, self.source.reference):
                    _copy_clean(file, folder / name)

        stamps = {name: self.source.entry(name).stamp for name in names}
        return self.origin.local_folder(key_of(["small files", stamps]), fill)

    def digests(self, names: Iterable[str]) -> dict[str, str]:
        """Of those small files that it has."""
        folder = self.small_files()
        return {name: _digest(folder / name) for name in names if name in self.source.paths}

    def weight_files(self) -> dict[str, Path]:
        names = self.source.weights
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            return dict(zip(names, pool.map(self._file, names), strict=True))

    def link_into(self, folder: Path, *, weights: bool = True) -> None:
        """Fill `folder` with links to the files needed, and to nothing else."""
        files = {path.name: path for path in self.small_files().iterdir()}
        for name, file in (files | (self.weight_files() if weights else {})).items():
            (folder / name).symlink_to(file)

    @contextmanager
    def reading(self, folder: Path) -> Iterator[Path]:
        """While `folder` stands for the source: errors name the source, and edits are noticed."""
        with _renaming(folder, self.source.reference):
            yield folder
        for name in self.source.weights:
            self.origin.check_unchanged(self.source.paths[name], self.source.entry(name))

    def _file(self, name: str) -> Path:
        return self.origin.file(self.source.paths[name], self.source.entry(name))


@contextmanager
def _renaming(folder: Path, reference: Reference) -> Iterator[None]:
    try:
        yield
    except EnginesmithError as error:
        error.args = (str(error).replace(str(folder), str(reference)),)
        raise


def _copy_clean(file: Path, destination: Path) -> None:
    """transformers and PEFT refuse a byte-order mark."""
    if file.suffix == ".json":
        read_json(file, _MAX_SMALL_FILE_BYTES)
    if file.suffix in _TEXT_SUFFIXES or file.name == "merges.txt":
        destination.write_bytes(read_text(file, _MAX_SMALL_FILE_BYTES).encode())
    else:
        shutil.copyfile(file, destination)


def _digest(file: Path) -> str:
    if file.name.endswith("config.json"):
        return config_digest(read_json(file))
    return hashlib.sha256(file.read_bytes()).hexdigest()
