"""Keeps a download to a few connections while those are enough to keep the cores busy."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from enginesmith.machine import usable_cores

_TURNS_PER_CORE = 2
_WATCH_SECONDS = 0.2
_BUSY_SHARE = 0.35  # of the cores; the rest may go to the kernel, or to a store on this machine


class Throttle:
    """Gives turns to a few threads at a time, and to all of them once the process is seen idle.

    From a nearby store, more connections only push each other's blocks out of the CPU's cache.
    """

    def __init__(self) -> None:
        self._cores = usable_cores()
        self._turns = threading.Semaphore(_TURNS_PER_CORE * self._cores)
        self._is_lifted = False

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until this thread may transfer."""
        has_turn = False
        while not (has_turn or self._is_lifted):
            before = time.process_time()
            has_turn = self._turns.acquire(timeout=_WATCH_SECONDS)
            busy = (time.process_time() - before) / _WATCH_SECONDS
            if not has_turn and busy < _BUSY_SHARE * self._cores:
                self._is_lifted = True
        try:
            yield
        finally:
            if has_turn:
                self._turns.release()
