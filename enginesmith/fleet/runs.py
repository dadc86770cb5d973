"""Waiting for a flow run on another worker, never without a limit."""

import contextlib
import math
import time
from collections.abc import Callable

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled, Cancelling

from enginesmith.errors import StageError, TransientError
from enginesmith.settings import load_settings

_POLL_SECONDS = 1


def wait_for(
    run: FlowRun, timeout_seconds: float = math.inf, on_poll: Callable[[], None] = lambda: None
) -> FlowRun:
    """The run once it has ended. If the waiting ends first, the run is cancelled."""
    limits = {"find a worker": load_settings().queue_timeout_seconds, "finish": timeout_seconds}
    phase, since = "find a worker", time.monotonic()
    with get_client(sync_client=True) as client:
        try:
            while not (run.state and run.state.is_final()):
                if phase != "finish" and run.state and run.state.is_running():
                    phase, since = "finish", time.monotonic()
                if time.monotonic() - since > limits[phase]:
                    raise StageError(
                        f"The run '{run.name}' did not {phase} in {limits[phase]:.0f} s, and was "
                        f"cancelled. Check the workers of the pool {run.work_pool_name}."
                    )
                time.sleep(_POLL_SECONDS)
                run = client.read_flow_run(run.id)
                on_poll()
        except BaseException:
            with contextlib.suppress(Exception):
                queued = run.state and run.state.is_scheduled()
                client.set_flow_run_state(run.id, Cancelled() if queued else Cancelling())
            raise
    return run


def unexplained_end(run: FlowRun) -> StageError:
    """For a run that left no outcome. One that lost its worker is worth another try."""
    assert run.state is not None
    kind = TransientError if run.state.is_crashed() else StageError
    return kind(f"The run '{run.name}' ended {run.state.name}. {run.state.message or ''}".strip())
