"""Checks a model, then writes its checkpoint with a thread per core."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from enginesmith.checkpoint.config import checkpoint_config
from enginesmith.checkpoint.layout import split_source, stage_tensors
from enginesmith.checkpoint.source import SourceWeights
from enginesmith.checkpoint.writer import StageWriter
from enginesmith.errors import InputError, StageError
from enginesmith.files import write_json
from enginesmith.hashing import FileDigest, digest_file
from enginesmith.machine import usable_cores
from enginesmith.model.config import check_layout, read_model
from enginesmith.model.families import FAMILY_NAMES
from enginesmith.model.spec import ModelSpec
from enginesmith.values import Dtype

CONVERTER_VERSION = 1
"""Part of a checkpoint's key. Raise it when the same input would give other bytes."""

MAX_THREADS = 16


def check_tensors(model_dir: Path) -> None:
    """Refuse weights whose names, shapes or dtypes are not the config's. Reads headers only."""
    SourceWeights(model_dir, read_convertible(model_dir))


def convert_checkpoint(
    model_dir: Path,
    out: Path,
    *,
    dtype: Dtype,
    tp_size: int = 1,
    pp_size: int = 1,
    merge: Sequence[Path] = (),
    digests: bool = False,
) -> dict[str, FileDigest]:
    """Fill the empty folder `out`. With `digests`, returns those of its files, by name.

    `merge` names PEFT adapters to fold into the weights.
    """
    model = read_convertible(model_dir)
    check_layout(model, tp_size, pp_size)
    source = SourceWeights(model_dir, model, merge)
    writers = []
    for stage in range(pp_size):
        paths = [out / f"rank{stage * tp_size + rank}.safetensors" for rank in range(tp_size)]
        tensors = {
            name: [split_source(each, tp_size, model.num_kv_heads) for each in stack]
            for name, stack in stage_tensors(model, stage, pp_size).items()
        }
        writers.append(StageWriter(paths, tensors, source, dtype))
    needed, free = sum(w.file_size for w in writers) * tp_size, shutil.disk_usage(out).free
    if needed > free:
        raise InputError(
            f"The checkpoint needs {needed / 1e9:,.2f} GB, and the disk of {out.parent} has "
            f"{free / 1e9:,.2f} GB free. Free some space or use another disk."
        )
    source.check_copies()
    if source.changes_embeddings:
        model = model.model_copy(update={"tied_embeddings": False})
    try:
        written = _write_ranks(writers, digests)
        write_json(out / "config.json", checkpoint_config(model, dtype, tp_size, pp_size))
    except OSError as error:
        raise StageError(
            f"Cannot write the checkpoint in {out.parent}: {error.strerror}."
        ) from None
    return {**written, "config.json": digest_file(out / "config.json")} if digests else {}


def read_convertible(model_dir: Path) -> ModelSpec:
    """`read_model`, refusing what only TensorRT-LLM's own converter can take."""
    model = read_model(model_dir)
    if model.family is None:
        raise InputError(
            f"The model is a {model.architecture}, and this converter reads {FAMILY_NAMES}. "
            "Build it from a recipe with the tensorrt_llm toolchain."
        )
    return model


def _write_ranks(writers: list[StageWriter], hashed: bool) -> dict[str, FileDigest]:
    for writer in writers:
        writer.create_files()
    # glibc keeps freed memory only up to twice the largest block it has seen. Show it a large one,
    # or it gives each block's buffers back to the kernel and page faults double the time.
    np.empty(24 << 20, np.uint8)
    # Stages take turns, because a filesystem lets one thread at a time write to a file.
    jobs = sorted(((s, w) for w in writers for s in w.chunk_starts), key=lambda job: job[0])
    chunks: dict[Path, list[str]] = {path: [] for writer in writers for path in writer.paths}
    with ThreadPoolExecutor(min(MAX_THREADS, usable_cores())) as pool:
        results = pool.map(lambda job: job[1].write_chunk(job[0], hashed), jobs)
        for (_, writer), result in zip(jobs, results, strict=True):
            for path, digest in zip(writer.paths, result, strict=hashed):
                chunks[path].append(digest)
    return {
        path.name: FileDigest.from_chunks(writer.file_size, chunks[path])
        for writer in writers
        for path in writer.paths
        if hashed
    }
