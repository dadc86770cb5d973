"""Finished work that is not in the store yet. It waits in the work area, so it is made once."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from enginesmith.errors import IntegrityError
from enginesmith.hashing import FileDigest, key_of
from enginesmith.store.disk import disk_errors, files_under
from enginesmith.store.documents import Document
from enginesmith.store.records import StageOutput
from enginesmith.store.workarea import WorkArea

log = logging.getLogger(__name__)

_FILES, _NOTE = "files", "finished.json"
_FRESH_SECONDS = 7 * 24 * 3600


class _Note(Document):
    """Written beside a folder once its stage has finished."""

    meta: dict[str, Any]
    digests: dict[str, FileDigest]
    stamp: str
    """Changes when a file of the folder does, or a file that it links to."""


@contextmanager
def finished_folder(
    work: WorkArea, identity: str, make: Callable[[Path], StageOutput]
) -> Iterator[tuple[Path, StageOutput]]:
    """Yield the folder that `make` fills, or the one that it filled for a run that then failed.

    The folder is removed only when the block ends without an error.
    """
    start = f"unsent-{identity[:32]}-"
    with disk_errors(work.root), ExitStack() as stack:
        for kept in work.copies.glob(f"{start}*/{_NOTE}"):
            folder = kept.parent
            if stack.enter_context(work.claimed(folder)) and (note := _read_note(folder)):
                log.info("Storing what an earlier attempt finished, from %s", folder)
                break
        else:
            work.trim()
            with work.scratch() as scratch:
                (scratch / _FILES).mkdir()
                output = make(scratch / _FILES)
                note = _Note(
                    meta={**output.meta}, digests={**output.digests}, stamp=_stamp(scratch)
                )
                (scratch / _NOTE).write_bytes(note.encode())
                folder = work.copies / f"{start}{uuid.uuid4().hex[:8]}"
                stack.enter_context(work.claimed(folder, wait=True))
                scratch.rename(folder)
        yield folder / _FILES, StageOutput(note.meta, note.digests)


def _read_note(folder: Path) -> _Note | None:
    """The note, if the files are still as the stage left them."""
    with suppress(OSError, IntegrityError):
        note = _Note.decode((folder / _NOTE).read_bytes(), _NOTE)
        fresh = time.time() - (folder / _NOTE).stat().st_mtime < _FRESH_SECONDS
        return note if fresh and note.stamp == _stamp(folder) else None
    return None


def _stamp(folder: Path) -> str:
    stats = {name: p.stat() for name, p in files_under(folder / _FILES).items() if p.exists()}
    return key_of({name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()})
