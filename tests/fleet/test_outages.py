"""A run that waits for a step, while a proxy in front of the Prefect server fails."""

import time

import pytest

from enginesmith.errors import StageError
from tests.support.flaky_s3 import flaky_s3


@pytest.fixture
def proxied(prefect_server, monkeypatch):
    """A running flow run, and the proxy through which Prefect's client now reaches it."""
    from prefect import flow, get_client, settings
    from prefect.states import Running

    with get_client(sync_client=True) as client:
        run = client.create_flow_run(flow(name="step")(lambda: None), state=Running())
    with flaky_s3(settings.PREFECT_API_URL.value()) as proxy:
        changed = {
            settings.PREFECT_API_URL: f"{proxy.endpoint}/api",
            settings.PREFECT_CLIENT_MAX_RETRIES: 0,
        }
        with settings.temporary_settings(changed):
            yield run, proxy


def state_of(run):
    from prefect import get_client

    with get_client(sync_client=True) as client:
        return client.read_flow_run(run.id).state.name


@pytest.mark.parametrize("fault", ["busy", "full", "lose-answer"], ids=["503", "507", "cut off"])
def test_failed_polls_do_not_cancel_a_healthy_step(proxied, fault):
    from enginesmith.fleet.runs import RunWatcher

    run, proxy = proxied
    proxy.spoil(fault, "GET", str(run.id), times=2)
    with RunWatcher(run) as watcher:
        watcher.poll()
    assert sum(str(run.id) in path for _, path, _ in proxy.requests) == 3
    assert state_of(run) == "Running"


def test_a_long_wait_polls_seldom_and_a_step_that_overruns_is_cancelled(proxied, monkeypatch):
    from enginesmith.fleet import runs

    class Clock:
        now = time.monotonic()
        polls = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now, self.polls = self.now + seconds, self.polls + 1

    def wait():
        with runs.RunWatcher(run, timeout_seconds=3600) as watcher:
            while not watcher.ended:
                watcher.poll()

    run, _ = proxied
    monkeypatch.setattr(runs, "time", clock := Clock())
    with monkeypatch.context() as quick:
        quick.setattr(runs, "surviving_outages", lambda read: None)
        with pytest.raises(StageError, match="did not finish in 3600 s"):
            wait()
    assert clock.polls < 400
    assert state_of(run) in ("Cancelling", "Cancelled")
