"""A step goes to another worker, and its results come back, through the store."""

import uuid
from collections.abc import Iterable
from datetime import datetime

from enginesmith.errors import EnginesmithError, InputError, StageError, TransientError
from enginesmith.fleet.placement import needs_of, runs_elsewhere
from enginesmith.fleet.runs import RunWatcher, submit_step
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.progress import read_progress
from enginesmith.pipeline.runner import Runner, records_of
from enginesmith.pipeline.stage import Stage, Step
from enginesmith.pipeline.summary import Failure, StageResult
from enginesmith.store import StageOutput, Store
from enginesmith.values import Value


class _Ticket(Value):
    plan: Plan
    options: Options
    started_at: datetime
    finished: list[str]


class _Reply(Value):
    results: dict[str, StageResult] = {}
    failure: Failure | None = None


class FleetRunner(Runner):
    """Sends each step that has work to its pool. A stage's task here waits for its result there."""

    def __init__(self, context: Context, run_id: str | None = None) -> None:
        super().__init__(context, run_id)
        self._elsewhere = False
        self._watcher: RunWatcher | None = None
        self._ticket, self._reply = "", _Reply()

    def enter_step(self, step: Step) -> None:
        super().enter_step(step)
        sent = self.context.options.use_pools and self.has_work(step)
        self._elsewhere = sent and runs_elsewhere(self.plan, step)

    def leave_step(self) -> None:
        if self._watcher:
            self._watcher.wait_for_end()
        self._watcher = None
        super().leave_step()

    def timeout_seconds(self, stage: Stage) -> float | None:
        """Elsewhere, the worker holds the stage to its timeout, and the wait has its own limits."""
        return None if self._elsewhere else super().timeout_seconds(stage)

    def execute(self, stage: Stage, needs: Iterable[StageResult]) -> StageResult:
        if not self._elsewhere:
            return super().execute(stage, needs)
        try:
            result = self._wait_for(stage)
        except EnginesmithError as error:
            failure = Failure.of(error)
            result = StageResult(
                name=stage.name, label=stage.label, state="failed", failure=failure
            )
        return self.keep(result.model_copy(update={"records": records_of([*needs, result])}))

    def _wait_for(self, stage: Stage) -> StageResult:
        # After an error there is no watcher, so that a retry submits the step again.
        watcher, self._watcher = self._watcher or self._submit(stage.step), None
        with watcher:
            while stage.label not in self._reply.results:
                if self._reply.failure:
                    raise self._reply.failure.error()
                if watcher.ended:
                    raise watcher.unexplained_end()
                watcher.poll(self._read_reply)
        self._watcher = watcher
        return self._reply.results[stage.label]

    def _submit(self, step: Step) -> RunWatcher:
        context, self._ticket, self._reply = self.context, uuid.uuid4().hex, _Reply()
        ticket = _Ticket(
            plan=self.plan,
            options=context.options,
            started_at=context.started_at,
            finished=self.passed_stages,
        )
        context.store.put(
            "plan", self._ticket, None, StageOutput(meta=ticket.model_dump(mode="json"))
        )
        run = submit_step(self.plan, step, self._ticket, context.store.location)
        return RunWatcher(run, needs_of(self.plan, step).timeout_seconds)

    def _read_reply(self) -> None:
        if record := self.context.store.lookup("outcome", self._ticket):
            self._reply = _Reply.model_validate(record.meta)


class WorkerRunner(Runner):
    """Runs a step that a `FleetRunner` sent, which holds the step's lease meanwhile."""

    def __init__(self, store: Store, ticket: str, step: Step) -> None:
        if (record := store.lookup("plan", ticket)) is None:
            raise InputError(
                f"This worker does not find its work in {store.location}. Workers must share one "
                "store."
            )
        sent = _Ticket.model_validate(record.meta)
        super().__init__(
            Context(sent.plan, store, sent.options, sent.started_at, None, step == "prepare")
        )
        self.progress = read_progress(self.context, sent.finished)
        self._ticket = ticket

    def enter_step(self, step: Step) -> None:
        """Do nothing: the run that sent the step has entered it."""

    def send_results(self) -> None:
        """Store the results so far. A run that is killed or cancelled sends no more."""
        results = {
            label: result.model_copy(update={"failure": _final(result.failure)})
            for label, result in self.results.items()
        }
        reply = _Reply(results=results, failure=_final(self.failure))
        made = StageOutput(meta=reply.model_dump(mode="json"))
        self.context.store.put("outcome", self._ticket, None, made, replace=True)


def _final(failure: Failure | None) -> Failure | None:
    """The worker has used up the retries of a passing fault, so the step is not sent again."""
    passing = failure and failure.kind == TransientError.__name__
    return Failure.of(StageError(failure.message)) if failure and passing else failure
