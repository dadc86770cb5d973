"""A local folder that stands for a source."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from enginesmith.errors import InputError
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


@contextmanager
def about(source: Source) -> Iterator[None]:
    """A recipe has several sources, so a refusal must say which it means."""
    try:
        yield
    except InputError as error:
        if str(source.reference) in str(error):
            raise
        raise InputError(f"{source.reference}: {error}") from None
