"""Runs jobs that mostly wait for their subprocesses, each in a thread."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from enginesmith.processes.child import Child, on_start

_Result = TypeVar("_Result")


def side_by_side(jobs: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """Return the jobs' results in order or, once all have ended, raise the first one's error.

    An interrupt or a timeout reaches only the calling thread. It then ends the jobs' subprocesses,
    so that each job fails and cleans up after itself.
    """
    children: list[Child] = []
    interrupted = threading.Event()

    def watch(child: Child) -> None:
        children.append(child)
        if interrupted.is_set():
            child.stop()

    def run(job: Callable[[], _Result]) -> _Result:
        on_start.set(watch)
        return job()

    with ThreadPoolExecutor(len(jobs)) as threads:
        try:
            futures = [threads.submit(contextvars.copy_context().run, run, job) for job in jobs]
            wait(futures)
        except BaseException:
            interrupted.set()
            for child in children:
                child.stop()
            raise
    return [future.result() for future in futures]
