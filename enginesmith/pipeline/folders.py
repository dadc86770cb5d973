"""Local folders that stand for a source, on workers that can reach it and those that cannot."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from enginesmith.pipeline.job import Job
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
def original_files(job: Job, source: Source) -> Iterator[Path]:
    if job.reaches_sources:
        with source_folder(source, job.store) as folder:
            yield folder
        return
    stored = [job.folder("source", source.key)]
    stored += [
        job.folder("tokenizer", p.tokenizer_key) for p in job.plan.parts if p.source == source
    ]
    with job.store.scratch() as folder:
        for name, file in {file.name: file for part in stored for file in part.iterdir()}.items():
            (folder / name).symlink_to(file)
        yield folder
