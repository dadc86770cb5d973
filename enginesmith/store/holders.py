"""Who holds a lease, and whether that process is known to be dead."""

import os
import socket
from pathlib import Path

from enginesmith.values import Value


class Holder(Value):
    host: str
    pid: int
    process_table: str | None = None
    """Equal for two processes only if they see the same process ids: same boot, same container."""
    started: str | None = None
    """Tells the process from a later one with its id."""

    @classmethod
    def this_process(cls) -> "Holder":
        pid = os.getpid()
        status = _status(pid)
        return cls(
            host=socket.gethostname(),
            pid=pid,
            process_table=_process_table(),
            started=status[1] if status else None,
        )

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_known_dead(self) -> bool:
        """False when this machine cannot tell; then only expiry frees the lease."""
        if self.process_table is None or self.process_table != _process_table():
            return False
        try:
            os.getpgid(self.pid)
        except ProcessLookupError:
            return True
        except PermissionError:
            return False
        status = _status(self.pid)
        return status is not None and (status[0] == "Z" or status[1] != self.started)


def _process_table() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _status(pid: int) -> tuple[str, str] | None:
    """A process's state letter and start time."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], fields[19]
    except (OSError, IndexError):
        return None
