"""Claims in the store that last while their holder lives: leases on keys, and pins against gc.

Age is measured on the store's clock alone, so machines whose clocks disagree still agree on it.
A lease only saves work. Safety comes from compare-and-swap on what the holder goes on to write.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress

from tenacity import Retrying, retry_if_result, wait_random_exponential

from enginesmith.errors import EnginesmithError
from enginesmith.store import layout
from enginesmith.store.backend import Backend, Blob, ConflictError
from enginesmith.store.documents import Document
from enginesmith.store.holders import Holder

log = logging.getLogger(__name__)

RENEW_SECONDS = 10.0
LEASE_SECONDS = 45.0
PIN_SECONDS = 900.0  # nobody waits for a pin, so it can outlast a long outage


class Claim(Document):
    holder: Holder
    seconds: float
    """How long after its last renewal the claim lasts; 0 once released."""
    items: tuple[str, ...] = ()
    """What a pin protects, or what gc is deleting."""
    nonce: str
    """Makes every write differ from the last, as S3's versions are digests of the content."""


def live_claim(backend: Backend, key: str, blob: Blob | None) -> Claim | None:
    claim = Claim.salvage(blob, f"{backend.location}/{key}")
    if blob and claim and claim.seconds and not claim.holder.is_known_dead():
        return claim if backend.now() - blob.modified < claim.seconds else None
    return None


def pinned(backend: Backend) -> set[str]:
    """The places that live runs rely on."""
    keys = (entry.key for entry in backend.entries(layout.PINS) if layout.is_document(entry.key))
    claims = (live_claim(backend, key, backend.read(key)) for key in keys)
    return {item for claim in claims if claim for item in claim.items}


def _wait_until(ready: Callable[[], bool]) -> None:
    # At random, or waiters wake together and get in one a round.
    pause = wait_random_exponential(0.02, max=2, exp_base=1.5)
    Retrying(retry=retry_if_result(lambda done: not done), wait=pause)(ready)


class Lease:
    """Entering waits for the current holder. A thread renews the claim until it is left."""

    def __init__(self, backend: Backend, key: str) -> None:
        self._backend = backend
        self._key = key
        self._holder = Holder.this_process()
        self._token = uuid.uuid4().hex
        self._items: tuple[str, ...] = ()
        self._version: str | None = None
        self._renewed = 0.0
        self._writing = threading.Lock()

    def __enter__(self) -> "Lease":
        awaited: set[Holder] = set()

        def take() -> bool:
            blob = self._backend.read(self._key)
            if other := live_claim(self._backend, self._key, blob):
                if other.holder not in awaited:
                    log.info("Waiting for %s, which holds %s", other.holder, self._key)
                    awaited.add(other.holder)
                return False
            self._version = blob.version if blob else None
            with suppress(ConflictError):
                self._write(LEASE_SECONDS)
                return True
            return False

        _wait_until(take)
        self._renewal = _Renewal(self._renew)
        return self

    def __exit__(self, *_: object) -> None:
        self._renewal.stop()
        # Overwritten, because conditional deletes are not portable. Failing that, it expires.
        with suppress(ConflictError, EnginesmithError):
            self._write(0)

    @property
    def held(self) -> bool:
        """True only with time to spare, so that the next step ends before anyone takes over."""
        return time.monotonic() - self._renewed < LEASE_SECONDS * 2 / 3

    def announce(self, items: Iterable[str]) -> None:
        self._items = tuple(items)
        self._renew()

    def _renew(self) -> None:
        try:
            self._write(LEASE_SECONDS)
        except ConflictError:
            # A renewal that seemed to fail may have landed; otherwise the lease has moved on.
            blob = self._backend.read(self._key)
            claim = Claim.salvage(blob, self._key)
            if blob and claim and claim.nonce.startswith(self._token):
                self._version = blob.version
                with suppress(ConflictError):
                    self._write(LEASE_SECONDS)
                    return
            self._renewed = float("-inf")

    def _write(self, seconds: float) -> None:
        with self._writing:
            started = time.monotonic()
            nonce = f"{self._token}-{uuid.uuid4().hex[:8]}"
            claim = Claim(holder=self._holder, seconds=seconds, items=self._items, nonce=nonce)
            self._version = self._backend.swap(self._key, claim.encode(), self._version)
            self._renewed = started


class Pins:
    """What one run relies on.

    A run writes its pin and then reads what gc is deleting; gc writes what it is deleting and then
    reads the pins. Whatever the order, at least one of them sees the other.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._key = layout.pin(uuid.uuid4().hex)
        self._items: frozenset[str] = frozenset()
        self._safe: set[str] = set()
        self._writing = threading.Lock()
        self._renewal = _Renewal(self._write)

    def add(self, *items: str) -> None:
        """Whatever of these still exists on return will stay."""
        if not (new := set(filter(None, items)) - self._safe):
            return

        def spared_by_gc() -> bool:
            gc = live_claim(self._backend, layout.GC_LEASE, self._backend.read(layout.GC_LEASE))
            return gc is None or new.isdisjoint(gc.items)

        self._write(new)
        _wait_until(spared_by_gc)
        self._safe |= new

    def release(self) -> None:
        self._renewal.stop()
        if self._items:
            with suppress(EnginesmithError):
                self._backend.delete([self._key])

    def _write(self, new: Iterable[str] = ()) -> None:
        with self._writing:
            self._items = self._items.union(new)
            if self._items:
                claim = Claim(
                    holder=Holder.this_process(),
                    seconds=PIN_SECONDS,
                    items=tuple(sorted(self._items)),
                    nonce=uuid.uuid4().hex,
                )
                self._backend.write(self._key, claim.encode())


class _Renewal:
    def __init__(self, renew: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(renew,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self, renew: Callable[[], None]) -> None:
        while not self._stopped.wait(RENEW_SECONDS):
            try:
                renew()
            except EnginesmithError as error:
                log.warning("Could not renew a lease, and will try again: %s", error)
