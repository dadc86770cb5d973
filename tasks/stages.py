"""Makes each stage a Prefect task run, with its retries, its timeout and its place in the graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Completed
from prefect.utilities.timeout import timeout

from enginesmith.errors import EnginesmithError, StageError, TransientError
from enginesmith.pipeline.runner import Runner, checked
from enginesmith.pipeline.stage import Stage
from enginesmith.pipeline.stages import publish
from enginesmith.pipeline.summary import Failure, StageResult
from enginesmith.processes import side_by_side
from enginesmith.tasks.reporting import failed
from enginesmith.tasks.retries import RETRY_DELAYS_SECONDS, with_retries

Planned = TypeVar("Planned")

_PLAN_TIMEOUT_SECONDS = 24 * 3600  # the first plan of a source in S3 downloads it, to hash it


class Tasks:
    """Runs a runner's stages as task runs. Stages that need no other follow `planned`."""

    def __init__(self, runner: Runner, planned: State[Any] | None = None) -> None:
        self.runner = runner
        self._roots = [planned] if planned else []
        self._states: dict[str, State[Any]] = {}

    def __call__(self, stage: Stage, *needs: StageResult) -> StageResult:
        """Run a stage and return its result, or raise the error that it failed with."""
        runner = self.runner
        with_retries(lambda: runner.enter_step(stage.step))
        execute, seconds = partial(runner.execute, stage, needs), runner.timeout_seconds(stage)
        return self._run(stage.name, stage.label, execute, needs, seconds)

    def each(self, stages: Sequence[Stage], *needs: StageResult) -> list[StageResult]:
        """Run stages of one kind that do not need each other, side by side where that pays."""
        jobs, first = [partial(self, stage, *needs) for stage in stages], stages[0]
        if len(jobs) == 1 or not first.can_overlap(self.runner.context, len(jobs)):
            return [job() for job in jobs]
        with_retries(lambda: self.runner.enter_step(first.step))
        return side_by_side(jobs)

    def publish(self, *needs: StageResult) -> None:
        """Run the last stage, or raise the error that it failed with. `tune` stops before it."""
        runner, seconds = self.runner, publish.TIMEOUT_SECONDS
        runner.leave_step()
        if not runner.context.options.candidate:
            self._run("publish", "publish", lambda: runner.publish(needs), needs, seconds)

    def _run(
        self,
        name: str,
        label: str,
        execute: Callable[[], StageResult],
        needs: Sequence[StageResult],
        timeout_seconds: float | None,
    ) -> StageResult:
        results: list[StageResult] = []

        def stage() -> Any:
            results.append(result := execute())
            if result.failure:
                return failed(result.failure, "The flow run's message has the cause.")
            return Completed(name="Cached" if result.state == "cached" else "Completed")

        after = [self._states[need.label] for need in needs] or self._roots
        self._states[label] = state = _run_task(label, stage, after, timeout_seconds)
        if state.name == "TimedOut" or not results:
            return self._fail(name, label, _unfinished(label, state, timeout_seconds))
        return checked(results[-1])

    def _fail(self, name: str, label: str, failure: Failure) -> StageResult:
        result = StageResult(name=name, label=label, state="failed", failure=failure)
        return checked(self.runner.keep(result))


class UnreportedTasks(Tasks):
    """Gives stages the same retries and timeouts, without the task runs that need a server."""

    def _run(
        self,
        name: str,
        label: str,
        execute: Callable[[], StageResult],
        needs: Sequence[StageResult],
        timeout_seconds: float | None,
    ) -> StageResult:
        def attempt() -> StageResult:
            try:
                with timeout(timeout_seconds):
                    result = execute()
            except TimeoutError:
                return self._fail(name, label, _timed_out(label, timeout_seconds))
            return checked(result)

        return with_retries(attempt)


def plan_task(plan: Callable[[], Planned]) -> tuple[Planned, State[Any]]:
    """Run `plan` as the first task. Return its result, and the state that the stages follow."""
    outcomes: list[Planned | Failure] = []

    def attempt() -> Any:
        try:
            outcomes.append(plan())
        except EnginesmithError as error:
            outcomes.append(failure := Failure.of(error))
            return failed(failure, "The flow run's message has the cause.")
        return None

    state = _run_task("plan", attempt, [], _PLAN_TIMEOUT_SECONDS)
    outcome = outcomes[-1] if outcomes else _unfinished("plan", state, _PLAN_TIMEOUT_SECONDS)
    if isinstance(outcome, Failure):
        raise outcome.error()
    return outcome, state


def _run_task(
    label: str, work: Callable[[], Any], after: list[State[Any]], timeout_seconds: float | None
) -> State[Any]:
    """The store is a task's only cache. `wait_for` draws the edges of the graph."""
    return task(
        name=label.partition(" ")[0],
        task_run_name=label,
        cache_policy=NO_CACHE,
        persist_result=False,
        timeout_seconds=timeout_seconds,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_may_pass,
    )(work)(wait_for=after, return_state=True)


def _may_pass(_task: Any, _run: Any, state: State[Any]) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


def _unfinished(label: str, state: State[Any], timeout_seconds: float | None) -> Failure:
    if state.name == "TimedOut":
        return _timed_out(label, timeout_seconds)
    return Failure.of(StageError(f"The stage '{label}' failed. {state.message}"))


def _timed_out(label: str, seconds: float | None) -> Failure:
    return Failure.of(StageError(f"The stage '{label}' did not finish in {seconds:,.0f} s."))
