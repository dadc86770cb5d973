"""Makes each stage a Prefect task run, with its retries, its timeout and its place in the graph."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Completed

from enginesmith.errors import EnginesmithError, StageError, TransientError
from enginesmith.pipeline.runner import Runner, checked
from enginesmith.pipeline.stage import Stage
from enginesmith.pipeline.stages import publish
from enginesmith.pipeline.summary import Failure, StageResult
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
        timeout = runner.timeout_seconds(stage)
        return self._run(
            stage.name, stage.label, lambda: runner.execute(stage, needs), needs, timeout
        )

    def publish(self, *needs: StageResult) -> None:
        """Run the last stage, or raise the error that it failed with. `tune` stops before it."""
        runner, timeout = self.runner, publish.TIMEOUT_SECONDS
        runner.leave_step()
        if not runner.context.options.candidate:
            self._run("publish", "publish", lambda: runner.publish(needs), needs, timeout)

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
            failure = _unfinished(label, state, timeout_seconds)
            result = StageResult(name=name, label=label, state="failed", failure=failure)
            results.append(self.runner.keep(result))
        return checked(results[-1])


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
    timed_out = state.name == "TimedOut"
    how = (
        f"did not finish in {timeout_seconds:,.0f} s." if timed_out else f"failed. {state.message}"
    )
    return Failure.of(StageError(f"The stage '{label}' {how}"))
