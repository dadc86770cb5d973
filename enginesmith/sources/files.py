"""A source's files on this machine."""

import contextvars
import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Self, TypeVar

from enginesmith.errors import EnginesmithError
from enginesmith.files import read_json, read_text
from enginesmith.hashing import key_of
from enginesmith.sources import selection
from enginesmith.sources.companions import ADAPTER_TOKENIZER_FILES, unused_file_warnings
from enginesmith.sources.locations import Reference
from enginesmith.sources.origin import Entry, Origin
from enginesmith.sources.source import Source, config_digest
from enginesmith.store import Store

T = TypeVar("T")

_MAX_SMALL_FILE_BYTES = 256 << 20
_TEXT_FILES = (".json", ".jinja", "merges.txt")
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
        selection.check_unquantized(reference, offered, read)
        weights, index = selection.weight_files(reference, offered, read)
        wanted = {config, index, *weights}
        is_model = reference.kind == "model"
        wanted.update(selection.TOKENIZER_FILES if is_model else ADAPTER_TOKENIZER_FILES)
        root_first = sorted(map(PurePosixPath, listing.files), key=lambda path: len(path.parts))
        paths = {path.name: str(path) for path in root_first if selection.is_license(path.name)}
        paths |= {name: path for name, path in offered.items() if name in wanted}
        source = Source(
            reference=reference,
            license=listing.license,
            paths=paths,
            files={path: listing.files[path] for path in paths.values()},
            weights=tuple(weights),
            config_digest=digest,
            warnings=tuple(unused_file_warnings(reference, offered)),
        )
        return cls(source, store)

    def identify(self, *, read: bool) -> Source:
        """Hash the weights that the origin lists no hash for."""

        def hashed(name: str) -> tuple[str, Entry]:
            path, entry = self.source.paths[name], self.source.entry(name)
            sha256 = self.origin.sha256(path, entry, read=read)
            return path, entry.model_copy(update={"sha256": sha256})

        files = self.source.files | dict(_side_by_side(hashed, self.source.weights))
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
        return dict(zip(names, _side_by_side(self._file, names), strict=True))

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


def _side_by_side(work: Callable[[str], T], names: Sequence[str]) -> list[T]:
    """In daemon threads, so that an interrupt does not wait for whole shards."""
    if len(names) == 1:
        return [work(names[0])]
    calls = [(contextvars.copy_context(), name) for name in names]  # for the run's log
    with ThreadPool(_PARALLEL_FILES) as pool:
        return pool.starmap(lambda context, name: context.run(work, name), calls, chunksize=1)


@contextmanager
def _renaming(folder: Path, reference: Reference) -> Iterator[None]:
    try:
        yield
    except EnginesmithError as error:
        error.args = (str(error).replace(str(folder), str(reference)),)
        raise


def _copy_clean(file: Path, destination: Path) -> None:
    """Copy a small file. Text is written as plain UTF-8, all that transformers and PEFT read."""
    if file.suffix == ".json":
        read_json(file, _MAX_SMALL_FILE_BYTES)
    if file.name.endswith(_TEXT_FILES):
        destination.write_bytes(read_text(file, _MAX_SMALL_FILE_BYTES).encode())
    else:
        shutil.copyfile(file, destination)


def _digest(file: Path) -> str:
    if file.name.endswith("config.json"):
        return config_digest(read_json(file))
    return hashlib.sha256(file.read_bytes()).hexdigest()
