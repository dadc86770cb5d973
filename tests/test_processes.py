import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from enginesmith.processes import run_process, side_by_side

pytestmark = pytest.mark.integration

SPAWN_AND_WAIT = (
    "import subprocess, sys, time;"
    "print(subprocess.Popen(['sleep', '600'], process_group=0).pid); time.sleep(600)"
)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_crash_is_described_and_its_log_kept(tmp_path):
    script = "import os; print('last words'); os.abort()"
    outcome = run_process([sys.executable, "-c", script], tmp_path / "a.log", timeout_seconds=60)
    assert outcome.failure == "crashed with SIGABRT"
    assert "last words" in outcome.log_tail


def test_a_timeout_ends_the_grandchildren_too(tmp_path):
    command = [sys.executable, "-c", SPAWN_AND_WAIT]
    outcome = run_process(command, tmp_path / "a.log", timeout_seconds=3)
    assert outcome.failure == "timed out after 3 s"
    assert not is_running(int(outcome.log_tail))


def test_nothing_outlives_an_owner_that_is_killed(tmp_path):
    owner_script = (
        "import pathlib, sys; from enginesmith.processes import run_process;"
        "run_process([sys.executable, '-c', sys.argv[1]], pathlib.Path(sys.argv[2]),"
        " timeout_seconds=None, on_line=lambda line: print(line, flush=True))"
    )
    command = [sys.executable, "-c", owner_script, SPAWN_AND_WAIT, tmp_path / "a.log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        grandchild = int(owner.stdout.readline())
        owner.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while is_running(grandchild) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(grandchild)


def test_an_interrupt_ends_the_processes_of_jobs_that_run_side_by_side(tmp_path):
    both_run, outcomes = threading.Barrier(2), []

    def interrupt(_line):
        if both_run.wait(60) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def job():
        command, log = [sys.executable, "-c", SPAWN_AND_WAIT], tmp_path / str(threading.get_ident())
        outcomes.append(run_process(command, log, timeout_seconds=60, on_line=interrupt))
        outcomes.append(run_process(["sleep", "600"], tmp_path / "next.log", timeout_seconds=60))

    with pytest.raises(KeyboardInterrupt):
        side_by_side([job, job])
    assert [outcome.returncode for outcome in outcomes] == [-signal.SIGTERM] * 4


def test_a_job_that_fails_lets_the_others_finish():
    failed, finished = threading.Event(), []

    def fail():
        failed.set()
        raise ValueError("the first")

    with pytest.raises(ValueError, match="the first"):
        side_by_side([fail, lambda: finished.append(failed.wait(60))])
    assert finished == [True]


def test_secrets_reach_neither_the_child_nor_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-very-private-token")
    script = "import os; print(os.environ.get('HF_TOKEN'), 'a-very-private-token')"
    outcome = run_process([sys.executable, "-c", script], tmp_path / "a.log", timeout_seconds=60)
    assert outcome.log_tail == "None [redacted]\n"
