"""The download stage."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from enginesmith.errors import IntegrityError
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.folders import source_folder
from enginesmith.pipeline.plan import Part
from enginesmith.pipeline.stage import Inputs, Output, Produced, Records, Stage, stage_key
from enginesmith.sources.files import SourceFiles
from enginesmith.sources.source import Source
from enginesmith.sources.uploaded import share_weights
from enginesmith.store import StageOutput


def download_inputs(part: Part) -> Inputs:
    """Return what the key of a model's tokenizer files is made from."""
    return part.source.content | part.tokenizer


class Download(Stage):
    """Brings the sources within reach, and stores the small files that a release carries."""

    name = "download"
    step = "prepare"

    @property
    def inputs(self) -> Inputs:
        return self.plan.of_parts(download_inputs)

    def outputs(self, records: Records) -> dict[str, Output]:
        tokenizers = {
            part.role("tokenizer"): Output(
                "tokenizer", stage_key(download_inputs(part)), partial(_tokenizer, part), True
            )
            for part in self.plan.parts
        }
        licenses = Output("licenses", stage_key(self.plan.licenses), _licenses, published=True)
        return tokenizers | {"licenses": licenses}

    def has_work(self, context: Context, records: Records) -> bool:
        return super().has_work(context, records) or bool(self._unshared(context, records))

    def run(self, context: Context, records: Records) -> Produced:
        made, ran = super().run(context, records)
        for part in self.plan.parts:
            ran |= _fetch_weights(part, context, records)
        for source in self._unshared(context, records):
            share_weights(source, context.store)
            ran = True
        return Produced(made, ran)

    def _unshared(self, context: Context, records: Records) -> list[Source]:
        """A GPU worker reads sources from the store, and so needs no Hub token."""
        if not context.options.use_pools or "validation" in records:
            return []
        return [s for s in self.plan.worker_sources if not context.store.lookup("source", s.key)]


def _fetch_weights(part: Part, context: Context, records: Records) -> bool:
    """Download the weights if this machine will read them, and return whether any arrived."""
    converts = not {part.folder, part.role("checkpoint")} & records.keys()
    judges = not (context.options.use_pools or part.request.is_draft or "validation" in records)
    on_another_worker = context.options.use_pools and context.plan.converted_by_toolchain
    files = SourceFiles(part.source, context.store)
    if judges or (converts and not on_another_worker):
        files.weight_files()
    return bool(files.origin.downloaded)


def _tokenizer(part: Part, context: Context, records: Records, out: Path) -> StageOutput:
    _fetch_weights(part, context, records)  # here, so that the record's timing counts them
    small_files = SourceFiles(part.source, context.store).small_files()
    for name in part.tokenizer:
        shutil.copyfile(small_files / name, out / name)
    return StageOutput()


def _licenses(context: Context, _records: Records, out: Path) -> StageOutput:
    for path in context.plan.licenses:
        folder, _, name = path.rpartition("/")
        (out / folder).mkdir(parents=True, exist_ok=True)
        small_files = SourceFiles(context.plan.sources[folder], context.store).small_files()
        shutil.copyfile(small_files / name, out / path)
    return StageOutput()


@contextmanager
def original_files(context: Context, records: Records, source: Source) -> Iterator[Path]:
    """Yield a folder of a source's files, also on a worker that reaches only the store."""
    store = context.store
    if context.reaches_sources:
        with source_folder(source, store) as folder:
            yield folder
        return
    if (weights := store.lookup("source", source.key)) is None:
        raise IntegrityError(f"The copy of {source.reference} is gone from {store.location}.")
    tokenizers = [records[p.role("tokenizer")] for p in context.plan.parts if p.source == source]
    stored = map(store.materialize, [weights, *tokenizers])
    with store.scratch() as folder:
        for name, file in {file.name: file for each in stored for file in each.iterdir()}.items():
            (folder / name).symlink_to(file)
        yield folder
