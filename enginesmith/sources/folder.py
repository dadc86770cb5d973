"""Sources in a folder. Their weights are read where they lie."""

import contextlib
from pathlib import Path

from enginesmith.errors import InputError, StageError
from enginesmith.sources.digests import remembered_sha256, sha256_of, stamp_of
from enginesmith.sources.origin import Entry, Listing, Origin


class FolderOrigin(Origin):
    def listing(self) -> Listing:
        files = {}
        for prefix in self.folders:
            folder = Path(self.reference.location, prefix)
            try:
                found = [path for path in folder.iterdir() if path.is_file()]
            except OSError as error:
                raise InputError(
                    f"Cannot read {folder}: {error.strerror}. Check the path."
                ) from None
            for path in found:
                status = path.stat()
                files[prefix + path.name] = Entry(size=status.st_size, stamp=stamp_of(status))
        return Listing(files=files)

    def file(self, path: str, entry: Entry) -> Path:
        self.check_unchanged(path, entry)
        return Path(self.reference.location, path)

    def sha256(self, path: str, entry: Entry, *, read: bool) -> str | None:
        file = self.file(path, entry)
        return sha256_of(file) if read else remembered_sha256(file)

    def check_unchanged(self, path: str, entry: Entry) -> None:
        file = Path(self.reference.location, path)
        if not file.exists():
            raise StageError(f"{file} is no longer there, or not on this worker. Restore it.")
        # A stamp also changes with a chmod, or on another machine's mount of the same folder.
        with contextlib.suppress(InputError):
            if stamp_of(file.stat()) == entry.stamp or sha256_of(file) == entry.sha256:
                return
        raise StageError(f"{file} changed during the run. Run again once it is fully written.")
