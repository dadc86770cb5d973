"""The cache of stage results: look one up, make it once, and get its files."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

from enginesmith.errors import IntegrityError
from enginesmith.hashing import key_of
from enginesmith.store import layout
from enginesmith.store.backend import Backend, Blob, ConflictError
from enginesmith.store.disk import disk_errors
from enginesmith.store.documents import update
from enginesmith.store.leases import Lease, Pins
from enginesmith.store.locations import open_backend
from enginesmith.store.mark import mark_store
from enginesmith.store.parts import Parts
from enginesmith.store.records import Record, StageOutput
from enginesmith.store.threads import retrying_through_outage
from enginesmith.store.unsent import finished_folder
from enginesmith.store.workarea import WorkArea, open_work_area
from enginesmith.values import check_name

log = logging.getLogger(__name__)

_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")
_TOUCH_SECONDS = 12 * 3600


def open_store(location: str | None = None) -> "Store":
    """The store at a folder or s3://bucket/prefix; by default, the one in the settings."""
    return Store(open_backend(location), open_work_area())


class Store:
    """Thread-safe. Pins belong to the object, so the threads of one run share one Store."""

    def __init__(self, backend: Backend, work: WorkArea) -> None:
        self.backend = backend
        self.location = backend.location
        self.parts = Parts(backend, work, self.pin)
        self._work = work
        self._guard = threading.Lock()
        self._pin_users = 0
        self._pins: Pins | None = None
        self._in_use = ExitStack()
        self._prepared = False

    def prepare(self) -> None:
        """Call before writing. It marks the location as a store, and refuses an unsafe one."""
        if not self._prepared:
            mark_store(self.backend)
            self._prepared = True

    def now(self) -> datetime:
        """The time by the store's clock, which every machine shares."""
        return datetime.fromtimestamp(self.backend.now(), UTC)

    def lookup(self, kind: str, key: str) -> Record | None:
        """The record, if it is there with all its files."""
        return self._usable(self._read(kind, key))

    def produce(
        self,
        kind: str,
        key: str,
        make: Callable[[Path], StageOutput],
        *,
        rebuild: bool = False,
        name: str | None = None,
    ) -> tuple[Record, bool]:
        """The record, and whether `make` had to fill an empty folder for it here.

        Files that will be published under `name` are stored where its readers can reach them,
        so that publishing copies nothing. A failed upload is retried for minutes. If it still
        fails, the next call on this machine uploads the same folder, and does not call `make`.
        """
        with self.pins():
            unwanted = self._read(kind, key) if rebuild else None
            if not rebuild and (record := self.lookup(kind, key)):
                return record, False
            with self.lease(kind, key):
                previous = self._read(kind, key)
                if previous != unwanted and (record := self._usable(previous)):
                    return record, False
                identity = key_of([self.location, kind, key, rebuild])
                with finished_folder(self._work, identity, make) as (folder, made):
                    mine = self._new_record(kind, key, folder, made, name, previous)
                    record = self._commit(mine, previous)
                    if record.files == mine.files and not self.backend.local_path(""):
                        with self._local_copy(record.content) as copy:
                            self.parts.keep_copy(record, folder, copy)
                return record, True

    def put(
        self,
        kind: str,
        key: str,
        folder: Path | None,
        made: StageOutput,
        *,
        replace: bool = False,
        name: str | None = None,
        reading: AbstractContextManager[object] | None = None,
    ) -> Record:
        """Store a folder that already exists, or only `made.meta`. The first record stays.

        The files are read inside `reading`; if it raises, no record is written.
        """
        with self.pins(), disk_errors(folder or self.location):
            retry = retrying_through_outage()
            previous = retry(self._read, kind, key)
            if not replace and (record := retry(self._usable, previous)):
                return record
            retry(self.prepare)
            with reading or nullcontext():
                record = self._new_record(kind, key, folder, made, name, previous)
            return self._commit(record, previous)

    def lease(self, kind: str, key: str) -> Lease:
        """A context that one holder at a time is in. Not re-entrant; `produce` takes it itself."""
        self.prepare()
        return Lease(self.backend, layout.lease(*_checked(kind, key)))

    def materialize(self, record: Record) -> Path:
        """A verified local folder of the record's files, to read and never to write."""
        with self.pins(), disk_errors(self.location):
            self.pin(record.prefix)
            try:
                return self._verified_folder(record)
            except IntegrityError as error:
                self.parts.verify(record.prefix, record.files)  # so that it is no longer a hit
                raise IntegrityError(
                    f"The stored {record.kind} is damaged: {error} The next run makes it again."
                ) from None

    def local_folder(self, name: str, fill: Callable[[Path], None]) -> Path:
        """`WorkArea.filled`, safe from trimming inside `pins`."""
        with self.pins():
            self._hold(*_checked(name))
            return self._work.filled(name, fill)

    @contextmanager
    def pins(self) -> Iterator[None]:
        """What is looked up, made or materialized inside is safe from gc and from trimming."""
        with self._guard:
            self._pin_users += 1
            if self._pins is None:
                self._pins = Pins(self.backend)
                self._in_use.callback(self._pins.release)
        try:
            yield
        finally:
            with self._guard:
                self._pin_users -= 1
                if not self._pin_users:
                    self._pins = None
                    self._in_use.close()

    def pin(self, *items: str) -> None:
        """Inside `pins`, protect objects and parts by their place in the store."""
        if pins := self._pins:
            pins.add(*items)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder in the work area, removed afterwards or, after a kill, by a later run."""
        with self._work.scratch() as folder:
            yield folder

    def trim_work_area(self) -> int:
        """Bring the work area under its limit; return the bytes freed."""
        return self._work.trim()

    def _read(self, kind: str, key: str) -> Record | None:
        place = layout.record(*_checked(kind, key))
        blob = self.backend.read(place)
        record = self._decode(blob, kind, key)
        if blob and record and self._pins:
            self.pin(place, record.prefix)
            if self.backend.now() - blob.modified > _TOUCH_SECONDS:
                with suppress(ConflictError):  # gc goes by when a record was last used
                    self.backend.swap(place, blob.data, blob.version)
        return record

    def _decode(self, blob: Blob | None, kind: str, key: str) -> Record | None:
        record = Record.salvage(blob, f"{self.location}/{layout.record(kind, key)}")
        return record if record and (record.kind, record.key) == (kind, key) else None

    def _usable(self, record: Record | None) -> Record | None:
        if record and not self.parts.is_intact(record.prefix, record.files):
            log.warning("The stored %s %s is damaged or incomplete.", record.kind, record.key[:12])
            return None
        return record

    def _new_record(
        self,
        kind: str,
        key: str,
        folder: Path | None,
        made: StageOutput,
        name: str | None,
        previous: Record | None,
    ) -> Record:
        name = name and check_name(name, "name")
        retry = retrying_through_outage()
        prefix, files = (
            retry(self.parts.add, folder, made.digests, name, previous) if folder else ("", {})
        )
        record = Record(
            kind=kind,
            key=key,
            created_at=self.now(),
            prefix=prefix,
            files=dict(sorted(files.items())),
            meta=dict(made.meta),
        )
        return Record.decode(record.encode(), key)  # exactly as a later lookup will return it

    def _commit(self, record: Record, replaces: Record | None) -> Record:
        """Write the record, unless another appeared meanwhile: others may already rely on that."""

        def first_wins(blob: Blob | None) -> Record:
            current = self._decode(blob, record.kind, record.key)
            if current is None or current == replaces:
                return record
            self.pin(current.prefix)
            return self._usable(current) or record

        place = layout.record(record.kind, record.key)
        retry = retrying_through_outage()
        retry(self.pin, place)
        return retry(lambda: update(self.backend, place, first_wins))

    def _verified_folder(self, record: Record) -> Path:
        if record.files and (folder := self.backend.local_path(record.prefix)):
            for name, digest in record.files.items():
                if not self._work.matches(folder / name, digest):
                    raise IntegrityError(f"{folder / name} does not match its digest.")
            return folder
        with self._local_copy(record.content) as folder:
            self.parts.mirror(record, folder)
            return folder

    def _hold(self, name: str) -> None:
        with self._guard:
            self._in_use.enter_context(self._work.using(name))

    @contextmanager
    def _local_copy(self, name: str) -> Iterator[Path]:
        self._hold(name)
        with self._work.filling(name) as folder:
            yield folder


def _checked(*words: str) -> tuple[str, ...]:
    for word in words:
        if not _WORD.fullmatch(word):
            raise ValueError(f"{word!r} cannot name something in the store")
    return words
