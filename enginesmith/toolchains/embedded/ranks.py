"""The owner's side of the rank processes. A dead or silent rank is an error, never a wait."""

import contextlib
import os
import pickle
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enginesmith.errors import StageError
from enginesmith.machine import usable_cores
from enginesmith.processes import Child, describe_exit
from enginesmith.startup import module_command
from enginesmith.toolchains.embedded.messages import Failed, Order

_WORKER = "enginesmith.toolchains.embedded.worker"
_SILENCE_SECONDS = 1800
_EXIT_SECONDS = 5
# By default each block's activations are handed back to the kernel, and faulted in again.
_KEEP_FREED_MEMORY = (
    f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={256 << 20}"
)


class RankGroup:
    def __init__(
        self,
        folder: Path,
        log: Path,
        world_size: int,
        *,
        compiled: bool,
        python: str | Path | None,
        timeout_seconds: float | None,
    ) -> None:
        self._timeout_seconds, self._started = timeout_seconds, time.monotonic()
        self._failure: str | None = None
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as far_ends:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="enginesmith-ranks-"))
            pairs = [socket.socketpair() for _ in range(world_size)]
            self._sockets = [stack.enter_context(near) for near, _ in pairs]
            self._readers = [stack.enter_context(near.makefile("rb")) for near in self._sockets]
            descriptors = [far_ends.enter_context(far).fileno() for _, far in pairs]
            mode = "compiled" if compiled else "eager"
            command = [*module_command(_WORKER, python), folder, mode]
            self._child = stack.enter_context(
                Child(
                    [*command, *map(str, descriptors)],
                    log,
                    env={**_rank_settings(world_size), "TMPDIR": scratch},
                    pass_fds=descriptors,
                    grace_seconds=_EXIT_SECONDS,
                )
            )
            self._cleanup = stack.pop_all()

    def ask(self, orders: Sequence[Order]) -> list[Any]:
        """Give each rank its order, and return the replies in rank order."""
        if self._failure:
            raise StageError(self._failure)
        self._failure = "The engine was interrupted in the middle of a step. Start it again."
        for connection, order in zip(self._sockets, orders, strict=True):
            connection.settimeout(self._seconds_left())
            # A rank that takes no orders gives no reply either, and `replies` says why.
            with contextlib.suppress(OSError):
                connection.sendall(pickle.dumps(order))
        replies = self.replies()
        self._failure = None
        return replies

    def replies(self) -> list[Any]:
        replies: dict[int, Any] = {}
        with selectors.DefaultSelector() as waiting:
            for rank, connection in enumerate(self._sockets):
                waiting.register(connection, selectors.EVENT_READ, rank)
            while len(replies) < len(self._sockets):
                if not (events := waiting.select(self._seconds_left())):
                    raise self._fail(self._timed_out())
                for key, _ in events:
                    replies[key.data] = self._read(key.data)
                    waiting.unregister(key.fileobj)
        return [replies[rank] for rank in sorted(replies)]

    def close(self) -> None:
        self._failure = self._failure or "The engine has been stopped."
        self._cleanup.close()

    def _read(self, rank: int) -> Any:
        self._sockets[rank].settimeout(self._seconds_left())
        try:
            reply = pickle.load(self._readers[rank])
        except TimeoutError:
            raise self._fail(self._timed_out()) from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._fail(self._death(rank)) from None
        if isinstance(reply, Failed):
            raise self._fail(reply.reason)
        return reply

    def _seconds_left(self) -> float:
        if self._timeout_seconds is None:
            return _SILENCE_SECONDS
        return max(1e-3, self._started + self._timeout_seconds - time.monotonic())

    def _timed_out(self) -> str:
        return f"The engine timed out after {self._timeout_seconds or _SILENCE_SECONDS:g} s."

    def _death(self, rank: int) -> str:
        try:
            return f"A rank {describe_exit(self._child.process.wait(_EXIT_SECONDS))}."
        except subprocess.TimeoutExpired:
            return f"Rank {rank} closed its connection."

    def _fail(self, reason: str) -> StageError:
        self._failure = reason
        self.close()
        return StageError(reason)


def _rank_settings(world_size: int) -> dict[str, str]:
    cores = usable_cores()
    return {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // world_size))),
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would make the launcher's fork unsafe
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _KEEP_FREED_MEMORY),
    }
