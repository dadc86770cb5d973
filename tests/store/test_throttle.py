"""A download uses few connections while it is busy, and all of them when it only waits."""

import itertools
import threading
import time

import pytest

from enginesmith.store.threads import in_parallel
from enginesmith.store.throttle import Throttle


@pytest.fixture
def throttle(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    return Throttle()


def test_transfers_that_only_wait_all_run_at_once(throttle, monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: 0)
    together = threading.Barrier(16)

    def transfer(_):
        with throttle.turn():
            return together.wait(30)

    assert sorted(in_parallel(transfer, range(16), 16)) == list(range(16))


def test_transfers_that_fill_the_cores_run_two_to_a_core(throttle, monkeypatch):
    monkeypatch.setattr(time, "process_time", itertools.count().__next__)
    running, four = set(), threading.Barrier(4)

    def transfer(number):
        with throttle.turn():
            running.add(number)
            four.wait(30)
            time.sleep(0.25)  # long enough for those that wait to look at the CPU
            count = len(running)
            running.remove(number)
        return count

    assert max(in_parallel(transfer, range(8), 8)) == 4


def test_it_works_on_a_system_without_cpu_affinity(monkeypatch):
    monkeypatch.delattr("os.sched_getaffinity")
    throttle = Throttle()

    def transfer(number):
        with throttle.turn():
            return number

    assert in_parallel(transfer, range(3)) == [0, 1, 2]
