"""What every task has in common."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from enginesmith.errors import TransientError

P = ParamSpec("P")
R = TypeVar("R")

RETRY_DELAYS_SECONDS = [2.0, 15.0, 60.0]


def _is_transient(_task: Any, _run: Any, state: State) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


def retried(work: Callable[P, R], run_name: str | None = None) -> Task[P, R]:
    """A task that is retried only for faults that may pass. The store is its only cache."""
    return task(
        name=work.__name__.replace("_", "-"),
        task_run_name=run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_transient,
    )(work)


def patiently(work: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """The same retries, for work too small to be worth a task run."""
    return Retrying(
        retry=retry_if_exception_type(TransientError),
        stop=stop_after_attempt(len(RETRY_DELAYS_SECONDS) + 1),
        wait=wait_chain(*map(wait_fixed, RETRY_DELAYS_SECONDS)),
        reraise=True,
    )(work, *args, **kwargs)
