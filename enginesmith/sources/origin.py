"""The one interface of every place that sources come from."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from enginesmith.hashing import key_of
from enginesmith.sources.locations import Reference
from enginesmith.store import Store, open_work_area
from enginesmith.store.disk import check_room, show_size
from enginesmith.values import Value

log = logging.getLogger(__name__)

_ANNOUNCED_BYTES = 10 << 20


class Entry(Value):
    size: int
    stamp: str
    """Changes whenever the content does."""
    sha256: str | None = None


class Listing(Value):
    files: dict[str, Entry]
    """By path from the source's root: its own files and those of the subfolder."""
    revision: str | None = None
    license: str | None = None


class Origin(ABC):
    def __init__(self, reference: Reference, store: Store | None = None) -> None:
        self.reference = reference
        self.store = store
        self.downloaded = False

    @abstractmethod
    def listing(self) -> Listing: ...

    @abstractmethod
    def file(self, path: str, entry: Entry) -> Path:
        """A local file with that content, downloaded if need be. Not to be changed."""

    def sha256(self, path: str, entry: Entry, *, read: bool) -> str | None:
        """None where only reading a large file can tell, and `read` is false."""
        return entry.sha256

    def check_unchanged(self, path: str, entry: Entry) -> None:  # noqa: B027 - copies never change
        """Raise if what `file` gave may no longer be what was listed."""

    @property
    def folders(self) -> list[str]:
        """The prefixes to list."""
        return ["", f"{self.reference.subfolder}/"] if self.reference.subfolder else [""]

    def download_once(self, path: str, entry: Entry, download: Callable[[Path], None]) -> Path:
        """Each file is kept by itself, so a cut download or a new revision reuses the others."""
        name = Path(path).name

        def fill(folder: Path) -> None:
            check_room(folder, entry.size)
            if entry.size > _ANNOUNCED_BYTES:
                log.info("Downloading %s/%s (%s)", self.reference, name, show_size(entry.size))
            download(folder / name)
            self.downloaded = True

        return self.local_folder(key_of(["download", name, entry.stamp]), fill) / name

    def local_folder(self, name: str, fill: Callable[[Path], None]) -> Path:
        """In the work area; through the store, the run's pins keep it from being trimmed."""
        return (self.store.local_folder if self.store else open_work_area().filled)(name, fill)
