"""Running transfers side by side, and again when they fail in passing."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
    wait_random_exponential,
)

from enginesmith.errors import TransientError
from enginesmith.store.backend import THREADS, ExpiredError

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 300.0
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MAY_PASS = retry_if_exception_type((TransientError, ExpiredError))


def in_parallel(
    work: Callable[[_Item], _Result], items: Iterable[_Item], threads: int = THREADS
) -> list[_Result]:
    """Results in order. After a failure or an interrupt, nothing more is started."""
    pool = ThreadPoolExecutor(threads)
    try:
        futures = [pool.submit(work, item) for item in items]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def retrying() -> Retrying:
    """Retries one request a few times, within about a second."""
    return Retrying(
        retry=_MAY_PASS, stop=stop_after_attempt(4), wait=wait_random_exponential(0.2), reraise=True
    )


def retrying_through_outage() -> Retrying:
    """Retries for minutes. For storing finished work, which costs more to redo than to wait for."""

    def warn(state: RetryCallState) -> None:
        assert state.outcome
        log.warning("%s Trying again in %g s.", state.outcome.exception(), state.upcoming_sleep)

    return Retrying(
        retry=_MAY_PASS,
        stop=stop_after_delay(OUTAGE_SECONDS),
        wait=wait_exponential(0.25, max=30),
        before_sleep=warn,
        reraise=True,
    )
