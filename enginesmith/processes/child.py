"""One supervised subprocess."""

import contextvars
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from enginesmith.errors import StageError
from enginesmith.redaction import environment_without_secrets, redact

_GUARD = Path(__file__).with_name("guard.py")
_TAIL_BYTES = 64 << 10
_NAME_BYTES = 15  # all that Linux keeps of a program's name

on_start: contextvars.ContextVar[Callable[["Child"], None]] = contextvars.ContextVar("on_start")
"""Is told of every child that starts in its context."""


class Child:
    """A command run without a shell or secrets, in its own session, with its output in `log`.

    Closing it, or the death of this process, ends the command and all that it started.
    `env` is added to this process's environment; None removes a variable.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        env: Mapping[str, str | None] | None = None,
        cwd: Path | None = None,
        on_line: Callable[[str], None] | None = None,
        pass_fds: Sequence[int] = (),
        grace_seconds: float = 10,
    ) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        merged = {**environment_without_secrets(), "PYTHONUNBUFFERED": "1", **(env or {})}
        try:
            self.process = subprocess.Popen(
                command,
                env={name: value for name, value in merged.items() if value is not None},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            raise StageError(f"Cannot start {command[0]}: {error.strerror}.") from None
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", _GUARD, str(self.process.pid), str(grace_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment_without_secrets(),
            start_new_session=True,
        )
        # The copied context lets lines reach the log of the Prefect run that started the command.
        self._pump = threading.Thread(
            target=contextvars.copy_context().run, args=(self._copy_output, on_line), daemon=True
        )
        self._pump.start()
        if watcher := on_start.get(None):
            watcher(self)

    def _copy_output(self, on_line: Callable[[str], None] | None) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output, self.log.open("ab", buffering=0) as log:
            for raw in output:
                line = redact(raw.decode(errors="replace"))
                log.write(line.encode())
                if on_line:
                    on_line(line.rstrip())

    def tail(self) -> str:
        """The end of the log; complete once the child is closed."""
        with self.log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace")

    def dead_helper(self, program: str) -> int | None:
        """The exit status of a process that the command started, and has not noticed die."""
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, ValueError):
                name, _, rest = stat.read_bytes().partition(b"(")[2].rpartition(b")")
                state, _, _, session, *_, status = rest.split()
                is_named = name == program.encode()[:_NAME_BYTES]
                if is_named and state == b"Z" and int(session) == self.process.pid:
                    return os.waitstatus_to_exitcode(int(status))
        return None

    def stop(self) -> None:
        """Begin to end the command, without waiting. Any thread may call this."""
        assert self._guard.stdin is not None
        self._guard.stdin.close()

    def close(self) -> None:
        self.stop()
        self._guard.wait()
        self.process.kill()
        self.process.wait()
        self._pump.join(timeout=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class Outcome:
    returncode: int
    failure: str | None
    """None on success, else words that follow the program's name: "timed out after 60 s"."""
    log_tail: str


def describe_exit(returncode: int) -> str:
    if returncode == -signal.SIGKILL:
        return "was killed (SIGKILL), most likely because the machine ran out of memory"
    if returncode < 0:
        return f"crashed with {signal.Signals(-returncode).name}"
    return f"exited with status {returncode}"


def run_process(
    command: Sequence[str | Path],
    log: Path,
    *,
    timeout_seconds: float | None,
    env: Mapping[str, str | None] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
) -> Outcome:
    with Child(command, log, env=env, cwd=cwd, on_line=on_line) as child:
        try:
            returncode = child.process.wait(timeout_seconds)
            failure = describe_exit(returncode) if returncode else None
        except subprocess.TimeoutExpired:
            failure = f"timed out after {timeout_seconds:g} s"
    return Outcome(child.process.returncode, failure, child.tail())
