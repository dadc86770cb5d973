"""Sources in the store, for workers that cannot reach where they came from."""

from dataclasses import replace
from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.hashing import key_of
from enginesmith.sources.files import SourceFiles
from enginesmith.sources.locations import STORE_PREFIX, Reference
from enginesmith.sources.origin import Entry, Listing, Origin
from enginesmith.sources.selection import CONFIG
from enginesmith.sources.source import Source
from enginesmith.store import Record, StageOutput, Store


def share_weights(source: Source, store: Store) -> None:
    """Store what the source's key covers. A new chat template then uploads no weights."""
    files, config = SourceFiles(source, store), CONFIG[source.reference.kind]
    with store.lease("source", source.key), store.scratch() as folder:
        if store.lookup("source", source.key):
            return
        files.link_into(folder)
        for link in folder.iterdir():
            if link.name not in (config, *source.weights) and not link.name.endswith(".index.json"):
                link.unlink()
        store.put("source", source.key, folder, StageOutput(), reading=files.reading(folder))


def upload(reference: Reference, store: Store) -> Reference:
    """The reference by which any worker finds it afterwards."""
    files = SourceFiles.open(reference, store)
    source = files.identify(read=True)
    share_weights(source, store)
    small = files.digests(set(source.paths) - set(source.weights))
    listing = {name: source.entry(name) for name in source.weights}
    listing |= {name: Entry(size=source.entry(name).size, stamp=small[name]) for name in small}
    meta = {"listing": Listing(files=listing).model_dump(mode="json"), "weights": source.key}
    key = key_of([source.key, small])
    store.put("upload", key, files.small_files(), StageOutput(meta=meta))
    return replace(reference, location=STORE_PREFIX + key, subfolder=None)


class UploadedOrigin(Origin):
    def _record(self, kind: str, key: str) -> Record:
        assert self.store is not None
        if record := self.store.lookup(kind, key):
            return record
        raise InputError(
            f"The uploaded {self.reference.kind} is not in the store {self.store.location}. "
            "Submit again, to the store that the workers use."
        )

    def _upload(self) -> Record:
        return self._record("upload", self.reference.location.removeprefix(STORE_PREFIX))

    def listing(self) -> Listing:
        return Listing.model_validate(self._upload().meta["listing"])

    def file(self, path: str, entry: Entry) -> Path:
        assert self.store is not None
        record = self._upload()
        if path not in record.files:
            record = self._record("source", record.meta["weights"])
        return self.store.materialize(record) / path
