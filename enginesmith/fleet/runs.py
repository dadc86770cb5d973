"""Starting a flow run on another worker, and waiting for it, never without a limit."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Self, cast

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling

from enginesmith.errors import InputError, StageError, TransientError
from enginesmith.fleet.connection import surviving_outages
from enginesmith.fleet.placement import job_variables, pool_for
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.stage import Step
from enginesmith.settings import load_settings

log = logging.getLogger(__name__)

_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.5, 30
_WIND_DOWN_SECONDS = 60


def submit_step(plan: Plan, step: Step, ticket: str, store: str) -> FlowRun:
    """Start `run-step` on the step's pool. The ticket makes a repeated request start it once."""
    pool = pool_for(plan, step)
    log.info("%s: submitted to the pool %s", step, pool)
    try:
        run = surviving_outages(
            lambda: run_deployment(
                f"run-step/{pool}",
                parameters={"step": step, "ticket": ticket, "store": store},
                job_variables=job_variables(plan, step),
                flow_run_name=f"{plan.recipe.label}: {step}",
                tags=[f"recipe:{plan.name}", f"gpu:{plan.target.gpu}"],
                idempotency_key=ticket,
                timeout=0,
            )
        )
    except ObjectNotFound:
        raise InputError(
            f"Nothing is deployed on the pool '{pool}', which builds for {plan.target.gpu}. "
            f"Run `enginesmith deploy --gpu-pool {pool}`, or map the GPU in ENGINESMITH_POOLS."
        ) from None
    return cast(FlowRun, run)


class RunWatcher:
    """Follows a flow run. An error or an interrupt inside its `with` block cancels the run."""

    def __init__(self, run: FlowRun, timeout_seconds: float = math.inf) -> None:
        self._run, self._timeout_seconds = run, timeout_seconds
        self._submitted = self._waiting_since = time.monotonic()
        self._started: float | None = None

    @property
    def ended(self) -> bool:
        return bool(self._run.state and self._run.state.is_final())

    def __enter__(self) -> Self:
        self._waiting_since = time.monotonic()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and not self.ended:
            queued = self._run.state and self._run.state.is_scheduled()
            with contextlib.suppress(Exception), get_client(sync_client=True) as client:
                client.set_flow_run_state(self._run.id, Cancelled() if queued else Cancelling())

    def poll(self, then: Callable[[], None] = lambda: None) -> None:
        """Pause, read the run's state, and call `then`. The pause grows with the wait."""
        self._check_limits()
        pause = (time.monotonic() - self._waiting_since) / 50
        time.sleep(min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))

        def read() -> None:
            with get_client(sync_client=True) as client:
                self._run = client.read_flow_run(self._run.id)
            then()

        surviving_outages(read)
        if self._started is None and self._run.state and self._run.state.is_running():
            self._started = time.monotonic()

    def wait_for_end(self) -> None:
        """Give a run whose work is over a moment to end, so that it ends before its parent."""
        self._waiting_since = time.monotonic()
        with contextlib.suppress(StageError):
            while not self.ended and time.monotonic() - self._waiting_since < _WIND_DOWN_SECONDS:
                self.poll()

    def unexplained_end(self) -> StageError:
        """Return the error for a run that left no result. A lost worker is worth another try."""
        name, state = self._run.name, self._run.state
        assert state is not None
        kind = TransientError if state.is_crashed() else StageError
        return kind(f"The run '{name}' ended {state.name}. {state.message or ''}".strip())

    def _check_limits(self) -> None:
        task, since, limit = "finish", self._started, self._timeout_seconds
        if since is None:
            task, since = "find a worker", self._submitted
            limit = load_settings().queue_timeout_seconds
        if time.monotonic() - since > limit:
            raise StageError(
                f"The run '{self._run.name}' did not {task} in {limit:.0f} s, and was cancelled. "
                f"Check the workers of the pool {self._run.work_pool_name}."
            )
