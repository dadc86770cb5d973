"""A job travels to a worker, and its outcome back, through the store."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from enginesmith.errors import InputError
from enginesmith.fleet.failure import Failure
from enginesmith.hashing import key_of
from enginesmith.pipeline.job import Job, Options, State
from enginesmith.pipeline.plan import Plan
from enginesmith.store import Made, Record, open_store
from enginesmith.values import Value


class _Order(Value):
    plan: Plan
    options: Options
    started_at: datetime
    redo: set[str]


class _Outcome(Value):
    states: dict[str, State]
    redo: set[str]
    report: Record | None
    failure: Failure | None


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
            raise InputError(
                f"This worker does not find its work in {location}. Workers must share one store."
            )
        order = _Order.model_validate(record.meta)
        job = Job(order.plan, store, order.options, order.started_at)
        job.redo = order.redo

        def leave(failure: Failure | None) -> None:
            outcome = _Outcome(states=job.states, redo=job.redo, report=job.report, failure=failure)
            store.put("outcome", ticket, None, Made(meta=outcome.model_dump(mode="json")))

        try:
            yield job
        except Exception as error:
            leave(Failure.of(error))
            raise
        else:
            leave(None)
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
    if outcome.failure:
        raise outcome.failure.error()
    return True
