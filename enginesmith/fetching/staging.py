"""Assembling a release next to DEST from files that DEST has and files from the store."""

import filecmp
import json
import logging
from pathlib import Path

from enginesmith.errors import IntegrityError
from enginesmith.fetching.destination import Destination, Receipt
from enginesmith.files import link_or_copy
from enginesmith.hashing import FileDigest, key_of
from enginesmith.registry.manifest import (
    MANIFEST_FILE,
    RECEIPT_FILE,
    SIGNATURE_FILE,
    TRITON_FOLDER,
    TRITON_TEMPLATE_FOLDER,
    Manifest,
)
from enginesmith.registry.signing.bundle import Bundle
from enginesmith.serving.paths import render_repository
from enginesmith.store.backend import Backend
from enginesmith.store.disk import files_under, remove
from enginesmith.store.transfer import Download, Progress, download, file_matches

log = logging.getLogger(__name__)


def stage_files(
    manifest: Manifest, dest: Destination, backend: Backend | None, progress: Progress | None
) -> int:
    """Put every file in `dest.staged`, verified, and return the bytes that had to be moved."""
    previous = dest.manifest()
    was_at = {digest: path for path, (_, digest) in previous.files().items()} if previous else {}
    wanted: dict[str, Download] = {}
    dest.staged.mkdir(parents=True)
    for path, (key, digest) in manifest.files().items():
        (dest.staged / path).parent.mkdir(parents=True, exist_ok=True)
        if kept := _already_has(dest.path, [path, was_at.get(digest, path)], digest):
            link_or_copy(kept, dest.staged / path)
        else:
            wanted[path] = Download(key, digest, dest.downloads / key_of([path, digest.blake3]))
    if backend is None:
        for path in wanted:
            raise IntegrityError(f"{dest.path / path} is missing or does not match its digest.")
        return 0
    for leftover in set(dest.downloads.glob("*")) - {job.path for job in wanted.values()}:
        remove(leftover)
    moved = download(backend, list(wanted.values()), progress)
    for path, job in wanted.items():
        link_or_copy(job.path, dest.staged / path)
    return moved


def finish(
    manifest: Manifest,
    signature: Bundle | None,
    dest: Destination,
    selector: str,
    serving_path: Path,
) -> bool:
    """Add what is made locally, and swap the release in unless DEST is the same already."""
    if (template := dest.staged / TRITON_TEMPLATE_FOLDER).is_dir():
        render_repository(template, dest.staged / TRITON_FOLDER, serving_path)
    (dest.staged / MANIFEST_FILE).write_bytes(manifest.encode())
    if signature:
        (dest.staged / SIGNATURE_FILE).write_text(json.dumps(signature), encoding="ascii")
    entries = tuple(sorted(entry.name for entry in dest.staged.iterdir()))
    receipt = Receipt(release=manifest.id, selector=selector, entries=entries)
    (dest.staged / RECEIPT_FILE).write_bytes(receipt.encode())

    staged = files_under(dest.staged)
    if dest.receipt() == receipt:
        strays = [
            path
            for entry in entries
            for name, path in files_under(dest.path / entry).items()
            if f"{entry}/{name}" not in staged and "__pycache__" not in name
        ]
        if not strays and all(_same(path, dest.path / name) for name, path in staged.items()):
            return False
        for path in strays:
            log.warning("Removing %s, which is not part of the release", path)
    dest.install()
    return True


def _already_has(root: Path, paths: list[str], digest: FileDigest) -> Path | None:
    for path in dict.fromkeys(paths):
        real = (root / path).resolve()
        # A link that leads out of DEST is someone else's file, and may change.
        if real.is_relative_to(root) and file_matches(real, digest):
            return real
    return None


def _same(staged: Path, present: Path) -> bool:
    return present.is_file() and (
        staged.samefile(present) or filecmp.cmp(staged, present, shallow=False)
    )
