"""Processes that outlive the command that started them, and are found again by a file."""

import contextlib
import subprocess
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_START_SECONDS = 300
_STOP_SECONDS = 5


def start(folder: Path, name: str, command: Sequence[str], env: Mapping[str, str]) -> None:
    with (folder / f"{name}.log").open("ab") as log:
        process = psutil.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    # With its start time, so that a reused process id is never taken for it.
    (folder / f"{name}.pid").write_text(f"{process.pid} {process.create_time()}")


def running(folder: Path) -> dict[str, psutil.Process]:
    found = {}
    for file in folder.glob("*.pid"):
        with contextlib.suppress(psutil.Error, ValueError):
            pid, started = file.read_text().split()
            process = psutil.Process(int(pid))
            same = abs(process.create_time() - float(started)) < 2
            if same and process.status() != psutil.STATUS_ZOMBIE:
                found[file.stem] = process
    return found


def wait_until_up(folder: Path, name: str, url: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while name in running(folder) and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return
        time.sleep(0.2)
    raise SystemExit(f"{name} did not start. See {folder / name}.log")


def stop_all(folder: Path) -> None:
    processes = []
    for service in running(folder).values():
        with contextlib.suppress(psutil.Error):
            processes += [service, *service.children(recursive=True)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                end(process)
        _, processes = psutil.wait_procs(processes, timeout=_STOP_SECONDS)
    for file in folder.glob("*.pid"):
        file.unlink()
