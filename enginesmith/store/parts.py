"""Parts: folders of files in the store. Putting them there, and knowing that they are whole."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from enginesmith.errors import InputError, IntegrityError, TransientError
from enginesmith.hashing import FileDigest, digest_file, key_of
from enginesmith.store import layout
from enginesmith.store.backend import AccessError, Backend, StoreFullError, check_unchanged
from enginesmith.store.disk import copy_and_digest, files_under, remove
from enginesmith.store.documents import Document
from enginesmith.store.records import Record, check_relative, content_of
from enginesmith.store.threads import in_parallel
from enginesmith.store.transfer import Download, check_stored, download
from enginesmith.store.workarea import LARGE_BYTES, WorkArea, partial_of

Listing = Mapping[str, FileDigest]
_HASH_FIRST_BYTES = 64 << 20


class Seal(Document):
    """The last finding about a part. It holds for as long as no file of the part is rewritten."""

    stamp: str
    intact: bool


class Parts:
    def __init__(self, backend: Backend, work: WorkArea, pin: Callable[[str], None]) -> None:
        self._backend = backend
        self._work = work
        self._pin = pin

    def is_intact(self, prefix: str, files: Listing) -> bool:
        """Costs a listing; files are read only if they were rewritten since the last finding."""
        if not files:
            return True
        if (stamp := self._stamp(prefix, files)) is None:
            return False
        seal = Seal.salvage(self._backend.read(layout.seal(prefix)), layout.seal(prefix))
        if seal and seal.stamp == stamp:
            return seal.intact
        return not self.verify(prefix, files)

    def verify(self, prefix: str, files: Listing) -> list[str]:
        """Read every byte, note the finding, and return what is wrong."""
        problems = []
        stamp = None
        with suppress(AccessError):  # readers may not list
            if (stamp := self._stamp(prefix, files)) is None:
                sizes = {entry.key: entry.size for entry in self._backend.entries(prefix)}
                return [
                    f"{self._backend.location}/{prefix}{name} is missing or has the wrong size."
                    for name, digest in files.items()
                    if sizes.get(prefix + name) != digest.size
                ]
        for name, digest in files.items():
            try:
                check_stored(self._backend, prefix + name, digest)
            except IntegrityError as error:
                problems.append(str(error))
                if path := self._backend.local_path(prefix + name):
                    self._work.forget(path)
        with suppress(AccessError):
            try:
                self._seal(prefix, stamp, intact=not problems)
            except StoreFullError:
                if problems:  # with no seal, the next lookup reads the files itself
                    self._backend.delete([layout.seal(prefix)])
        return problems

    def add(
        self, folder: Path, known: Listing, name: str | None, previous: Record | None
    ) -> tuple[str, Listing]:
        """Store a folder's files among the parts of `name`; return their prefix and digests."""
        with self._work.scratch() as scratch:
            paths, digests = self._gather(folder, known, scratch)
            if not paths:
                return "", {}
            unknown = [file for file in paths if file not in digests]
            unread_bytes = sum(paths[file].stat().st_size for file in unknown)
            if previous or self._backend.local_path("") or unread_bytes <= _HASH_FIRST_BYTES:
                found = in_parallel(lambda file: digest_file(paths[file]), unknown)
                digests |= dict(zip(unknown, found, strict=True))
                prefix = f"{layout.parts(name)}{content_of(digests)}/"
                if previous and previous.files == digests:
                    prefix = previous.prefix  # mends the releases that hold it, too
                self._pin(prefix)
                if self.is_intact(prefix, digests):
                    return prefix, digests
            else:
                # S3 wants the name before the bytes, and naming by content would read them twice.
                prefix = f"{layout.parts(name)}streamed-{uuid.uuid4().hex}/"
                self._pin(prefix)
            digests = self._backend.upload(prefix, paths, digests)
            self._finish(prefix, digests)
            return prefix, digests

    def share(self, record: Record, name: str) -> str:
        """Where readers of `name` find the record's files; copied there only if they are not."""
        self._pin(record.prefix)
        if not self.is_intact(record.prefix, record.files):
            raise IntegrityError(
                f"The {record.kind} files under {self._backend.location}/{record.prefix} are "
                "missing or damaged. Run the build again to make them anew."
            )
        if record.prefix.startswith(layout.parts(name)):
            return record.prefix
        prefix = f"{layout.parts(name)}{record.content}/"
        self._pin(prefix)
        if not self.is_intact(prefix, record.files):
            for file, digest in record.files.items():
                self._backend.copy(record.prefix + file, prefix + file, digest.size)
            self._finish(prefix, record.files)
        return prefix

    def mirror(self, record: Record, folder: Path) -> None:
        """Make `folder` a verified copy of a part in a bucket, moving only what it lacks."""
        folder.mkdir(exist_ok=True)
        for name, path in files_under(folder).items():
            if name not in record.files:
                path.unlink()
        lacking = {
            name: digest
            for name, digest in record.files.items()
            if not self._work.matches(folder / name, digest)
        }
        if not lacking:
            return
        self._work.trim(sum(digest.size for digest in lacking.values()))
        partial = partial_of(folder)
        jobs = [Download(record.prefix + n, digest, partial / n) for n, digest in lacking.items()]
        download(self._backend, jobs)
        for name, digest in lacking.items():
            self._keep(partial / name, folder / name, digest)
        remove(partial)

    def keep_copy(self, record: Record, made_in: Path, folder: Path) -> None:
        """Keep what was just uploaded, so that the next stage here need not download it."""
        for name, digest in record.files.items():
            path = made_in / name
            if not path.is_symlink() and self._work.owns(path) and path.resolve() == path:
                self._keep(path, folder / name, digest)

    def _keep(self, source: Path, destination: Path, digest: FileDigest) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.chmod(source.stat().st_mode & 0o555)
        source.replace(destination)
        self._work.remember(destination, digest)

    def _gather(
        self, folder: Path, known: Listing, scratch: Path
    ) -> tuple[dict[str, Path], dict[str, FileDigest]]:
        """The files to store, and those of their digests that cost no extra read."""
        paths, digests = files_under(folder), {}
        for index, (name, path) in enumerate(paths.items()):
            try:
                check_relative(name).encode()
            except ValueError:
                raise InputError(f"Cannot store a file named {name!r}. Rename it.") from None
            if not path.is_file():
                raise InputError(f"{path} is a broken link or not a regular file. Remove it.")
            size = path.stat().st_size
            digest = known.get(name) or self._work.recall(path)
            if digest and digest.size != size:
                check_unchanged(path, digest_file(path), digest)
            # A folder store links to what it is given, so it is never given a user's file.
            if self._backend.local_path("") and (size < LARGE_BYTES or not self._work.owns(path)):
                paths[name] = scratch / str(index)
                copied = copy_and_digest(path, paths[name])
                check_unchanged(path, copied, digest)
                digest = copied
            if digest:
                digests[name] = digest
        return paths, digests

    def _finish(self, prefix: str, files: Listing) -> None:
        if (stamp := self._stamp(prefix, files)) is None:
            raise TransientError(f"Files under {prefix} went missing as they were stored.")
        self._seal(prefix, stamp, intact=True)
        for name, digest in files.items():
            if path := self._backend.local_path(prefix + name):
                self._work.remember(path, digest)

    def _stamp(self, prefix: str, files: Listing) -> str | None:
        """Changes when any file is rewritten; None if one is missing or has the wrong size."""
        entries = {e.key.removeprefix(prefix): e for e in self._backend.entries(prefix)}
        if any(n not in entries or entries[n].size != digest.size for n, digest in files.items()):
            return None
        return key_of({name: [entries[name].stamp, files[name].blake3] for name in files})

    def _seal(self, prefix: str, stamp: str | None, *, intact: bool) -> None:
        if stamp:
            self._backend.write(layout.seal(prefix), Seal(stamp=stamp, intact=intact).encode())
