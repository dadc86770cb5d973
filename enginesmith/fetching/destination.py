"""The folder that a release is fetched to, and swapping a new release into it at once.

Usually the new release is staged beside DEST and the two folders are exchanged. A mount point
cannot be renamed, so there the release lies in DEST/.enginesmith, DEST's entries are links that
lead through one `current` link, and that link is replaced.
"""

import ctypes
import errno
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from enginesmith.errors import InputError, IntegrityError
from enginesmith.files import link_or_copy
from enginesmith.registry.manifest import (
    MANIFEST_FILE,
    RECEIPT_FILE,
    SIGNATURE_FILE,
    TRITON_FOLDER,
    Manifest,
    read_fetched,
)
from enginesmith.registry.signing.bundle import Bundle
from enginesmith.store.disk import file_lock, remove
from enginesmith.store.documents import Document

log = logging.getLogger(__name__)

_INSIDE = ".enginesmith"
_CURRENT = Path(_INSIDE, "current")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Receipt(Document):
    """Marks a folder as fetched, and says what it was fetched as."""

    release: str
    selector: str
    entries: tuple[str, ...]
    """The top-level names that are the release's. Any other is the user's, and is kept."""


class Destination:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self._linked = _must_stay_in_place(self.path)
        beside = self.path.parent / f".{self.path.name[:100]}.fetching"
        self._work = self.path / _INSIDE if self._linked else beside
        self.downloads = self._work / "downloads"
        """Outlives an interruption."""
        self.staged = self._work / "staged"

    def receipt(self) -> Receipt | None:
        with suppress(OSError, IntegrityError):
            return Receipt.decode((self.path / RECEIPT_FILE).read_bytes(), RECEIPT_FILE)
        return None

    def manifest(self) -> Manifest | None:
        with suppress(InputError, IntegrityError):
            return read_fetched(self.path)
        return None

    def signatures(self) -> list[Bundle]:
        """The signature that DEST holds, if any, unchecked."""
        with suppress(OSError, ValueError):
            return [json.loads((self.path / SIGNATURE_FILE).read_bytes())]
        return []

    def check(self) -> None:
        """Refuse anything but an absent folder, an empty one or a fetched release."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path} is not a folder. Choose a new or empty folder.")
        foreign = sorted(
            entry.name
            for entry in self.path.iterdir()
            if entry.name not in (_INSIDE, "lost+found") and not _is_our_link(entry)
        )
        if foreign and not (self.receipt() or self.manifest()):
            raise InputError(
                f"{self.path} holds {foreign[0]!r} and is not a fetched release, so it will not be "
                "replaced. Choose a new or empty folder."
            )

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Let one fetch work at a time, and yield whether this one had to wait for another."""
        lock = self._work / "lock" if self._linked else Path(f"{self._work}.lock")
        with ExitStack() as stack:
            if waited := not stack.enter_context(file_lock(lock, wait=False)):
                log.info("Waiting for another fetch into %s", self.path)
                stack.enter_context(file_lock(lock))
            stack.callback(lock.unlink)
            if not self.path.exists():
                with suppress(FileNotFoundError):  # killed between the two renames of _exchange
                    _aside(self.staged).rename(self.path)
            self.check()
            self._tidy(keep_downloads=True)
            try:
                yield waited
            except BaseException as error:
                self._tidy(keep_downloads=not isinstance(error, IntegrityError))
                raise
            self._tidy(keep_downloads=True)

    def users_entries(self) -> list[Path]:
        if not self.path.exists():
            return []
        ours = {_INSIDE, RECEIPT_FILE, MANIFEST_FILE}
        if receipt := self.receipt():
            ours.update(receipt.entries)
        elif manifest := self.manifest():
            ours.update((path.partition("/")[0] for path in manifest.files()), [TRITON_FOLDER])
            ours.add(SIGNATURE_FILE)
        return [e for e in self.path.iterdir() if e.name not in ours and not _is_our_link(e)]

    def install(self) -> None:
        """Make the staged release DEST's."""
        users = self.users_entries()
        for entry in users:
            if os.path.lexists(self.staged / entry.name):
                raise InputError(f"{entry} is not fetched, and the release has one too. Move it.")
        if self._linked:
            self._relink(users)
        elif not self.path.exists():
            self.staged.rename(self.path)
        else:
            for entry in users:
                _link_tree(entry, self.staged / entry.name)
            with suppress(PermissionError):
                os.chown(self.staged, -1, self.path.stat().st_gid)
            shutil.copymode(self.path, self.staged)
            _exchange(self.staged, self.path)

    def _relink(self, users: list[Path]) -> None:
        ours = [e for e in self.path.iterdir() if e not in users and e.name != _INSIDE]
        if not all(map(_is_our_link, ours)):
            # Fetched before it was mounted: put the same files behind links, then switch those.
            adopted = self._work / "adopted"
            adopted.mkdir()
            for entry in filter(Path.exists, ours):
                _link_tree(entry.resolve(), adopted / entry.name)
            self._make_current(adopted)
        for name in {entry.name for entry in (*ours, *self.staged.iterdir())}:
            if not _is_our_link(entry := self.path / name):
                link = self._work / f"link-{uuid.uuid4().hex}"
                link.symlink_to(_CURRENT / name)
                if os.path.lexists(entry):
                    _exchange(link, entry)
                else:
                    link.rename(entry)
        self._make_current(self.staged)
        for entry in ours:
            if not entry.exists():
                entry.unlink()

    def _make_current(self, folder: Path) -> None:
        release = folder.rename(self._work / f"release-{uuid.uuid4().hex[:12]}")
        link = self._work / f"link-{uuid.uuid4().hex}"
        link.symlink_to(release.name)
        link.replace(self.path / _CURRENT)

    def _tidy(self, *, keep_downloads: bool) -> None:
        current = self.path / _CURRENT
        kept = {"lock", current.name, current.resolve().name} if self._linked else set()
        if keep_downloads and any(self.downloads.glob("*")):
            kept.add(self.downloads.name)
        for entry in self._work.glob("*"):
            if entry.name not in kept:
                remove(entry)
        with suppress(OSError):
            self._work.rmdir()


def _must_stay_in_place(path: Path) -> bool:
    if not path.is_dir():
        return False
    return (
        (path / _INSIDE).is_dir()
        or _is_mount_point(path)
        or not os.access(path.parent, os.W_OK)
        or path.stat().st_uid != os.geteuid()
        or path.samefile(".")
    )


def _is_mount_point(path: Path) -> bool:
    # A bind mount from the same filesystem, such as a pod's subPath, fools `is_mount`.
    with suppress(OSError):
        escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % ord(match[0]), os.fsencode(path))
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
        return any(line.split(b" ")[4] == escaped for line in mounts)
    return path.is_mount()


def _is_our_link(entry: Path) -> bool:
    return entry.is_symlink() and entry.readlink() == _CURRENT / entry.name


def _link_tree(source: Path, destination: Path) -> None:
    if source.is_symlink():
        destination.symlink_to(source.readlink())
    elif source.is_dir():
        destination.mkdir()
        for child in source.iterdir():
            _link_tree(child, destination / child.name)
        shutil.copymode(source, destination)
    else:
        link_or_copy(source, destination)


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.old")


def _exchange(new: Path, old: Path) -> None:
    """Put `new` in the place of `old`: in one step where the filesystem can, which NFS cannot."""
    if renameat2 := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None):
        if not renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
            return
        if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise OSError(code, os.strerror(code), str(old))
    old.rename(_aside(new))
    try:
        new.rename(old)
    except BaseException:
        _aside(new).rename(old)
        raise
