"""Runs several builds at once, each as a subflow: a recipe's variants, or the nightly's recipes."""

import contextvars
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from enginesmith.errors import EnginesmithError, TransientError
from enginesmith.fleet.handover import FleetRunner
from enginesmith.pipeline.runner import Runner
from enginesmith.pipeline.start import BuildRequest
from enginesmith.pipeline.summary import RunSummary
from enginesmith.store import open_store
from enginesmith.tasks.retries import is_transient, with_retries

log = logging.getLogger(__name__)

Flow = Callable[[Runner], object]


def build_side_by_side(
    requests: Sequence[BuildRequest], flow: Flow, store: str | None, at_once: int
) -> list[RunSummary]:
    """Return the summary of each request's run. One that fails does not stop the others.

    Work that they have in common is done once, because each waits for the store's lease on it.
    """
    if at_once == 1:  # a timeout can interrupt a task only in the main thread
        return [_build(request, flow, store) for request in requests]
    pool = ThreadPoolExecutor(at_once)
    try:
        started = [
            pool.submit(contextvars.copy_context().run, _build, request, flow, store)
            for request in requests
        ]
        return [future.result() for future in started]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _build(request: BuildRequest, flow: Flow, location: str | None) -> RunSummary:
    """A request with nothing to do costs a few reads of the store, and no Prefect run."""

    store = None

    def attempt() -> RunSummary:
        nonlocal store
        store = open_store(location)
        with store.pins():
            runner = FleetRunner(request.plan(store))
            summary = runner.complete(flow)
        # A flow run has had its own retries.
        if is_transient(summary.failure) and not (runner.progress and runner.progress.pending):
            raise TransientError(str(summary.failure and summary.failure.message))
        return summary

    try:
        return with_retries(attempt)
    except Exception as error:
        expected = isinstance(error, EnginesmithError)
        log.error("%s: %s", request.recipe.label, error, exc_info=not expected)
        return request.failed(error, store)
