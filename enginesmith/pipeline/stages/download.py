"""Brings the sources within reach, and stores the small files that a release carries."""

import shutil
from pathlib import Path

from enginesmith.pipeline.job import Job
from enginesmith.pipeline.plan import Part
from enginesmith.sources.files import SourceFiles
from enginesmith.sources.uploaded import share_weights
from enginesmith.store import Made


def download(job: Job, part: Part) -> None:
    files = SourceFiles(part.source, job.store)

    def fetch_weights() -> None:
        # On a fleet the gate reads them from the store, so only converting needs them here.
        converted = job.store.lookup("engine", part.engine_key) or job.store.lookup(
            "checkpoint", part.checkpoint_key
        )
        if not converted or not (job.options.use_pools or part.request.is_draft):
            files.weight_files()

    def keep_tokenizer(out: Path) -> Made:
        fetch_weights()
        for name in part.tokenizer:
            shutil.copyfile(files.small_files() / name, out / name)
        return Made()

    job.produce("download", "tokenizer", part.tokenizer_key, keep_tokenizer)
    with job.stage("download"):
        fetch_weights()
    if files.origin.downloaded:
        job.note("download", "ran")


def keep_licenses(job: Job) -> None:
    def collect(out: Path) -> Made:
        for path in job.plan.licenses:
            folder, _, name = path.rpartition("/")
            (out / folder).mkdir(parents=True, exist_ok=True)
            small_files = SourceFiles(job.plan.sources[folder], job.store).small_files()
            shutil.copyfile(small_files / name, out / path)
        return Made()

    with job.stage("download"):
        job.store.produce("licenses", job.plan.licenses_key, collect, name=job.plan.name)


def share_sources(job: Job) -> None:
    """So that a build worker needs nothing but the store, and no Hub token."""
    with job.stage("download"):
        for source in job.plan.worker_sources:
            share_weights(source, job.store)
