"""Ends every process of a session once standard input closes. Run as a script.

The owner holds the other end of that pipe, so this also works after the owner gets SIGKILL.
It goes by session because mpirun moves each rank into a process group of its own.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path


def members(session: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, _, _, sid = stat.read_bytes().rpartition(b")")[2].split()[:4]
            if int(sid) == session and state != b"Z":
                found.append(int(stat.parent.name))
    return found


def end_session(session: int, grace_seconds: float) -> None:
    # The leader goes first and alone: a server stops its own helpers more cleanly than we can.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if os.getsid(session) == session:
            os.kill(session, signal.SIGTERM)
    deadline = time.monotonic() + grace_seconds
    while session in members(session) and time.monotonic() < deadline:
        time.sleep(0.05)
    deadline = time.monotonic() + 30
    while (left := members(session)) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    end_session(int(sys.argv[1]), float(sys.argv[2]))
