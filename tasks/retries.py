"""Which failures are tried again, and when."""

from collections.abc import Callable
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from enginesmith.errors import TransientError
from enginesmith.pipeline.summary import Failure

R = TypeVar("R")

RETRY_DELAYS_SECONDS = [2.0, 15.0, 60.0]


def is_transient(failure: Failure | None) -> bool:
    """Return whether this is a failure that may pass by itself."""
    return failure is not None and failure.kind == TransientError.__name__


def with_retries(work: Callable[[], R]) -> R:
    """Call `work` with a task's retries, where it is too small to be worth a task run."""
    return Retrying(
        retry=retry_if_exception_type(TransientError),
        stop=stop_after_attempt(len(RETRY_DELAYS_SECONDS) + 1),
        wait=wait_chain(*map(wait_fixed, RETRY_DELAYS_SECONDS)),
        reraise=True,
    )(work)
