"""Two views of a real backend: one whose writes go wrong, and a snapshot for checking it."""

from contextlib import contextmanager, suppress

from enginesmith.errors import TransientError
from enginesmith.store.backend import ConflictError

WRITES = ("write", "swap", "upload", "copy", "delete")
FAULTS = ("fails", "loses its answer", "is repeated", "is the last before a crash")


class Crash(BaseException):
    """The process has died: nothing more that it writes arrives."""


@contextmanager
def spoiled(backend, fault, number):
    """Inside, the write with this number, counted from 1, suffers the fault."""
    count = 0

    def spoil(real):
        def write(*arguments):
            nonlocal count
            count += 1
            if fault == "is the last before a crash" and count > number:
                raise Crash
            if count == number and fault == "fails":
                raise TransientError("The write failed.")
            result = real(*arguments)
            if count == number and fault == "loses its answer":
                raise TransientError("The answer was lost.")
            if count == number and fault == "is repeated":
                with suppress(ConflictError):
                    real(*arguments)
            return result

        return write

    for name in WRITES:
        setattr(backend, name, spoil(getattr(backend, name)))
    try:
        yield
    finally:
        for name in WRITES:
            delattr(backend, name)


class Snapshot:
    """All that lies under releases/. Refreshing costs one listing, and a read of what changed."""

    def __init__(self, backend):
        self.location, self.now = backend.location, backend.now
        self._backend = backend
        self._entries, self._blobs = {}, {}

    def refresh(self):
        entries = {entry.key: entry for entry in self._backend.entries("releases/")}
        self._blobs = {
            key: self._blobs[key] if self._entries.get(key) == entry else self._backend.read(key)
            for key, entry in entries.items()
        }
        self._entries = entries

    def read(self, key):
        return self._blobs.get(key)

    def data(self, key):
        return self._blobs[key].data if key in self._blobs else None

    def entries(self, prefix):
        return [entry for key, entry in self._entries.items() if key.startswith(prefix)]
