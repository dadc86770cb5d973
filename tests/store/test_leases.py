import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginesmith.store import layout, leases, open_store
from enginesmith.store.holders import Holder
from enginesmith.store.leases import Claim, live_claim
from tests.support.releases import maker, python, read_files

LEASE = layout.lease("engine", "k")
PRODUCE = """
import sys, time
from enginesmith.store import StageOutput, open_store

def make(folder):
    (folder / "rank0").write_text("half")
    print("making", flush=True)
    time.sleep(float(sys.argv[2]))
    return StageOutput()

print(open_store(sys.argv[1]).produce("engine", "k", make)[0].created_at)
"""


def claim_from_another_machine(store, seconds):
    claim = Claim(holder=Holder(host="gpu-7", pid=1), seconds=seconds, nonce="0")
    store.backend.write(LEASE, claim.encode())
    return claim


def is_live(store):
    return live_claim(store.backend, LEASE, store.backend.read(LEASE)) is not None


@pytest.mark.parametrize("kind", ["folder", "minio"])
@pytest.mark.integration
def test_eight_processes_build_once(kind, request):
    location = request.getfixturevalue(f"{kind}_location")
    command = python(PRODUCE, location, 2)
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    outputs = [run.communicate()[0].splitlines() for run in runs]
    assert [run.returncode for run in runs] == [0] * 8
    assert sum("making" in lines for lines in outputs) == 1
    assert len({lines[-1] for lines in outputs}) == 1


@pytest.mark.parametrize("rebuild", [False, True])
def test_threads_that_waited_report_cached(store_location, rebuild):
    store = open_store(store_location)
    together = threading.Barrier(8)

    def make(folder):
        time.sleep(1.5)
        return maker({"a": b"a"})(folder)

    def run(_):
        together.wait()
        return store.produce("engine", "k", make, rebuild=rebuild)[1]

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(run, range(8))) == 1


def test_a_builder_killed_on_this_machine_is_noticed_at_once(store_location, home):
    with subprocess.Popen(python(PRODUCE, store_location, 600), stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"making\n"
        store = open_store(store_location)
        assert is_live(store)
        run.kill()  # and left a zombie, as under a parent that is stuck
        started = time.monotonic()
        record, ran = store.produce("engine", "k", maker({"rank0": b"whole"}))
    assert ran
    assert time.monotonic() - started < leases.LEASE_SECONDS / 2
    assert read_files(store.materialize(record)) == {"rank0": b"whole"}
    with store.scratch():  # a zombie's other threads can hold its file locks a moment longer
        pass
    assert not list((home / "work/scratch").iterdir())


def test_a_lease_from_another_machine_is_waited_for_until_it_expires(store_location):
    assert leases.LEASE_SECONDS + leases.RENEW_SECONDS < 60
    store = open_store(store_location)
    started = time.monotonic()
    claim_from_another_machine(store, seconds=2)
    assert store.produce("engine", "k", maker({"a": b"a"}))[1]
    assert time.monotonic() - started > 0.9  # S3 stamps whole seconds


def test_a_lease_is_renewed_while_its_holder_lives(folder_location, monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.5)
    store = open_store(folder_location)
    with store.lease("engine", "k"):
        time.sleep(2)
        assert is_live(store)
    assert not is_live(store)


@pytest.mark.parametrize("skew", [-600, 600])
@pytest.mark.parametrize("kind", ["folder", "minio"])
def test_expiry_goes_by_the_stores_clock(kind, skew, request, monkeypatch):
    location = request.getfixturevalue(f"{kind}_location")
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + skew)
    store = open_store(location)
    claim_from_another_machine(store, seconds=45)
    assert is_live(store)
    assert store.now().timestamp() == pytest.approx(real(), abs=10)


def test_a_holder_that_lost_its_lease_does_no_harm(store_location):
    slow, fast = open_store(store_location), open_store(store_location)
    found = {}

    def stall(folder):
        claim_from_another_machine(fast, seconds=0)  # as if it had expired
        found["record"], _ = fast.produce("engine", "k", maker({"a": b"fast"}))
        found["claim"] = claim_from_another_machine(fast, seconds=45)
        return maker({"a": b"slow"})(folder)

    record, _ = slow.produce("engine", "k", stall)
    assert record == found["record"] == fast.lookup("engine", "k")
    assert read_files(slow.materialize(record)) == {"a": b"fast"}
    assert fast.backend.read(LEASE).data == found["claim"].encode()
