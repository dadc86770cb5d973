"""A job travels to a worker, and its outcome back, through the store."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from enginesmith import errors
from enginesmith.hashing import key_of
from enginesmith.pipeline.job import Job, Options, State
from enginesmith.pipeline.plan import Plan
from enginesmith.redaction import redact
from enginesmith.store import Made, Record, open_store
from enginesmith.values import Value

_ERRORS = {
    kind.__name__: kind
    for kind in (
        errors.InputError,
        errors.IntegrityError,
        errors.GateError,
        errors.TransientError,
    )
}


class _Order(Value):
    plan: Plan
    options: Options
    started_at: datetime
    redo: set[str]


class _Outcome(Value):
    states: dict[str, State]
    redo: set[str]
    report: Record | None
    error_kind: str | None = None
    error: str | None = None


def hand_out(job: Job) -> str:
    ticket = key_of(uuid.uuid4().hex)
    order = _Order(plan=job.plan, options=job.options, started_at=job.started_at, redo=job.redo)
    job.store.put("plan", ticket, None, Made(meta=order.model_dump(mode="json")))
    return ticket


@contextmanager
def step_job(location: str, ticket: str) -> Iterator[Job]:
    """On the worker. A run that is killed or cancelled leaves no outcome."""
    store = open_store(location)
    with store.pins():
        record = store.lookup("plan", ticket)
        if record is None:
            raise errors.InputError(
                f"This worker does not find its work in {location}. Workers must share one store."
            )
        order = _Order.model_validate(record.meta)
        job = Job(order.plan, store, order.options, order.started_at)
        job.redo = order.redo

        def leave(**failure: str) -> None:
            outcome = _Outcome(states=job.states, redo=job.redo, report=job.report, **failure)
            store.put("outcome", ticket, None, Made(meta=outcome.model_dump(mode="json")))

        try:
            yield job
        except Exception as error:
            leave(error_kind=type(error).__name__, error=redact(str(error)))
            raise
        else:
            leave()
        finally:
            store.trim_work_area()


def take_back(job: Job, ticket: str) -> bool:
    """Whether the worker left an outcome. Raises the error that it met, if any."""
    record = job.store.lookup("outcome", ticket)
    if record is None:
        return False
    outcome = _Outcome.model_validate(record.meta)
    job.forget_failures()
    for stage, state in outcome.states.items():
        job.note(stage, state)
    job.redo, job.report = outcome.redo, outcome.report or job.report
    if outcome.error_kind:
        raise _ERRORS.get(outcome.error_kind, errors.StageError)(outcome.error)
    return True
