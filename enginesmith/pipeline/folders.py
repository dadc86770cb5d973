"""A local folder that stands for a source."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from enginesmith.sources.files import SourceFiles
from enginesmith.sources.source import Source
from enginesmith.store import Store


@contextmanager
def source_folder(source: Source, store: Store) -> Iterator[Path]:
    files = SourceFiles(source, store)
    with store.scratch() as folder:
        files.link_into(folder)
        with files.reading(folder):
            yield folder
