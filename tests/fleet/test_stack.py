"""The deployments on `make stack`: a real server, real workers, and MinIO between them."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import psutil
import pytest
from tenacity import retry, retry_if_result, stop_after_delay, wait_fixed

from infra.stack import services, topology
from tests.support.cli import enginesmith, enginesmith_json
from tests.support.hub import REPO, hub_server
from tests.support.models import write_adapter
from tests.support.pipeline import QUICK_GATE, write_recipe
from tests.support.signing import make_keys

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
TOKEN = "a-private-hub-token"
FINAL = {"COMPLETED", "FAILED", "CANCELLED", "CRASHED"}


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)
    return found


class PatientClient(httpx.Client):
    """Prefect answers 503 while SQLite is busy. Its own client asks again too."""

    @retry(
        retry=retry_if_result(lambda response: response.status_code == 503),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(60),
    )
    def send(self, *arguments, **options):
        return super().send(*arguments, **options)


class Stack:
    def __init__(self, folder):
        self.folder, self.recipes = folder, folder / "recipes"
        shell = ["bash", "-c", '. "$0" && env -0', folder / "env"]
        self.env = dict(
            v.split("=", 1) for v in subprocess.check_output(shell, text=True).split("\0") if v
        )
        self.api = PatientClient(base_url=self.env["PREFECT_API_URL"], timeout=60)

    def post(self, path, body=None):
        return self.api.post(path, json=body or {}).raise_for_status().json()

    def prefect(self, *arguments):
        command = ["prefect", *map(str, arguments)]
        result = subprocess.run(command, env=self.env, capture_output=True, text=True, cwd=ROOT)
        assert result.returncode == 0, result.stdout + result.stderr

    def runs(self, since):
        """Those that were due after `since` and by now, oldest first."""
        due = {"after_": since.isoformat(), "before_": datetime.now(UTC).isoformat()}
        query = {"flow_runs": {"expected_start_time": due}, "sort": "EXPECTED_START_TIME_ASC"}
        return self.post("/flow_runs/filter", query)

    def gpu_steps(self, since):
        runs = [run for run in self.runs(since) if run["work_pool_name"] == "a100"]
        return [(run["parameters"]["step"], run["state_type"]) for run in runs]

    def graph(self, run):
        """By the name of each of a run's tasks, the names of those that it follows."""
        found = self.post("/task_runs/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})
        names = {task["id"]: task["name"] for task in found}
        return {
            task["name"]: {
                names.get(each["id"]) for each in task["task_inputs"].get("wait_for", [])
            }
            for task in found
            if not task["state"]["state_details"]["child_flow_run_id"]
        }

    def logs(self, run):
        """Every line, although Prefect gives 200 at a time."""
        lines, query = [], {"logs": {"flow_run_id": {"any_": [run["id"]]}}}
        while page := self.post("/logs/filter", query | {"offset": len(lines)}):
            lines += [line["message"] for line in page]
        return lines

    def set_patience(self, automation, seconds):
        query = {"automations": {"name": {"any_": [automation]}}}
        (found,) = self.post("/automations/filter", query)
        found["trigger"]["within"] = seconds
        changed = {key: found[key] for key in ("name", "trigger", "actions")}
        self.api.put(f"/automations/{found['id']}", json=changed).raise_for_status()

    def deployment(self, name):
        return self.api.get(f"/deployments/name/{name}").json()["id"]

    def start(self, recipe):
        path = f"/deployments/{self.deployment('build-engine/default')}/create_flow_run"
        return self.post(path, {"parameters": {"recipe": str(recipe)}})

    def ending(self, run):
        def state():
            found = self.api.get(f"/flow_runs/{run['id']}").json()["state_type"]
            return found in FINAL and found

        return until(state)

    def let_the_schedule_fire(self):
        """Moves the nightly schedule to a moment from now, and returns that run's summary."""
        since, deployment = datetime.now(UTC), self.deployment("rebuild-all/nightly")
        once = f"DTSTART:{since + timedelta(seconds=10):%Y%m%dT%H%M%S}\nRRULE:FREQ=DAILY;COUNT=1"
        schedules = [{"schedule": {"rrule": once, "timezone": "UTC"}, "active": True}]
        self.api.patch(
            f"/deployments/{deployment}", json={"schedules": schedules}
        ).raise_for_status()
        self.api.post(f"/deployments/{deployment}/schedule", json={}).raise_for_status()
        run = until(lambda: [r for r in self.runs(since) if r["auto_scheduled"]])[0]
        assert self.ending(run) == "COMPLETED"
        return json.loads(self.api.get("/artifacts/rebuild-all/latest").json()["data"])

    def build_worker_processes(self):
        home = str(self.folder / "build-worker")
        found = psutil.process_iter(["environ", "cmdline"])
        return [p for p in found if (p.info["environ"] or {}).get("ENGINESMITH_HOME") == home]

    def ranks(self):
        return [
            p for p in self.build_worker_processes() if "embedded" in " ".join(p.info["cmdline"])
        ]


@pytest.fixture(scope="module")
def hub(tiny_model):
    with hub_server(tiny_model) as hub:
        hub.token = TOKEN
        yield hub


@pytest.fixture(scope="module")
def stack(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("the stack")
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf")}
    command = [sys.executable, "-m", "infra.stack", "--folder", folder]
    subprocess.run([*command, "up"], env=env, check=True, cwd=ROOT)
    stack = Stack(folder)
    yield stack
    subprocess.run([*command, "down"], check=True, cwd=ROOT)
    assert not services.running(folder)
    assert not stack.build_worker_processes()


def test_a_deployment_builds_on_both_pools_and_the_schedule_redoes_only_what_changed(
    stack, tiny_model, tmp_path
):
    keys = make_keys(tmp_path)
    secrets = {"hf-token": TOKEN, "signing-key": keys.private.read_text()}
    save = [f"Secret(value={value!r}).save({name!r})" for name, value in secrets.items()]
    script = "; ".join(["from prefect.blocks.system import Secret", *save])
    subprocess.run([sys.executable, "-c", script], env=stack.env, check=True)
    adapter = write_adapter(tmp_path / "adapter", tiny_model, seed=1)
    write_recipe(stack.recipes, REPO, adapters={"support": str(adapter)})

    first = since = datetime.now(UTC)
    stack.prefect("deployment", "run", "build-engine/default", "-p", "recipe=tiny", "--watch")
    parent, build, validate = stack.runs(since)
    assert parent["work_pool_name"] == "cpu"
    assert stack.gpu_steps(since) == [("build", "COMPLETED"), ("validate", "COMPLETED")]
    until(lambda: "publish" in stack.graph(parent))
    assert stack.graph(parent) == {
        "plan": set(),
        "lora support": {"plan"},
        "download": {"plan"},
        "convert": {"download"},
        "build": {"convert"},
        "run cpp": {"build", "lora support"},
        "judge": {"run cpp"},
        "publish": {"judge"},
    }
    assert (stack.graph(build).keys(), stack.graph(validate).keys()) == (
        {"build"},
        {"run cpp", "judge"},
    )
    assert (parent["name"], "recipe:tiny" in parent["tags"]) == ("tiny", True)
    summary = stack.api.get("/artifacts/stages-tiny/latest").json()["data"]
    assert re.search(
        r"`build` \| ran \| `no release of this name yet` \| [\d.]+ \| `build-worker`", summary
    )
    assert validate["job_variables"]["memory_gib"] > 0
    assert "passed" in stack.api.get("/artifacts/report-tiny/latest").json()["data"]

    since = datetime.now(UTC)
    (unchanged,) = stack.let_the_schedule_fire()
    assert (unchanged["outcome"], stack.gpu_steps(since)) == ("unchanged", [])

    write_adapter(adapter, tiny_model, seed=2)
    (rebuilt,) = stack.let_the_schedule_fire()
    assert (rebuilt["outcome"], stack.gpu_steps(since)) == ("rebuilt", [("validate", "COMPLETED")])

    signed = ["--public-key", keys.public]
    fetched = enginesmith_json("fetch", "tiny", tmp_path / "dest", *signed, env=stack.env)
    assert fetched["release"][:12] == rebuilt["release"] != unchanged["release"]
    assert (tmp_path / "dest" / "adapters" / "support" / "model.lora_weights.npy").is_file()

    written = [*stack.folder.glob("*.log"), *(tmp_path / "dest").glob("*.*")]
    logs = "\n".join(line for run in stack.runs(first) for line in stack.logs(run))
    assert f"Release: tiny@{unchanged['release']}" in logs
    key_line = secrets["signing-key"].splitlines()[2]
    for secret in (TOKEN, key_line, stack.env["AWS_SECRET_ACCESS_KEY"]):
        assert not any(secret in text for text in [logs, *(f.read_text() for f in written)])


def test_a_remote_build_takes_its_folders_along(stack, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    recipe = write_recipe(tmp_path, model, name="remote")
    result = enginesmith_json("build", recipe, "--remote", "--channel", "staging", env=stack.env)
    assert result["stages"]["publish"] == "ran"
    assert result["channel"] == {"name": "staging", "outcome": "moved"}
    assert result["keys"] == enginesmith_json("plan", recipe)["keys"]

    sales = f"sales={write_adapter(tmp_path / 'sales', tiny_model, seed=3)}"
    shipped = enginesmith_json("ship", "remote@staging", sales, "--remote", env=stack.env)
    assert (shipped["stages"]["convert"], shipped["stages"]["lora"]) == ("cached", "ran")
    assert shipped["channel"] == {"name": "staging", "outcome": "moved"}

    for source, submitted in ((model, False), (REPO, True)):  # only the fleet reaches REPO
        write_recipe(tmp_path, source, name="remote", tp_size=3)
        said = enginesmith("build", recipe, "--remote", env=stack.env, expect=2).stderr
        assert ("1, 2, 4" in said, "Submitted" in said) == (True, submitted)


def test_a_cancelled_run_stops_its_step_and_a_dead_workers_step_is_run_again(
    stack, tiny_model, tmp_path
):
    recipe = write_recipe(
        tmp_path, tiny_model, name="faults", validate=QUICK_GATE | {"max_new_tokens": 8}
    )

    # Sooner than the 150 s that a real fleet waits, so that this test need not.
    stack.set_patience("enginesmith-crashed-runs", 60)

    def frozen_ranks():
        """Frozen, so that the step is still running when the fault arrives."""
        ranks = until(stack.ranks)
        for rank in ranks:
            rank.suspend()

    since, run = datetime.now(UTC), stack.start(recipe)
    frozen_ranks()
    stack.prefect("flow-run", "cancel", run["id"])
    assert stack.ending(run) == "CANCELLED"
    until(lambda: stack.gpu_steps(since)[-1] == ("validate", "CANCELLED"))
    until(lambda: not stack.ranks())
    assert "no release" in enginesmith("show", "faults", env=stack.env, expect=2).stderr

    since, run = datetime.now(UTC), stack.start(recipe)
    frozen_ranks()
    for process in stack.build_worker_processes():
        if "guard.py" not in " ".join(process.info["cmdline"]) and process not in stack.ranks():
            process.kill()
    until(lambda: not stack.ranks())
    topology.start_worker(stack.folder, "a100")
    assert stack.ending(run) == "COMPLETED"
    assert stack.gpu_steps(since) == [("validate", "CRASHED"), ("validate", "COMPLETED")]


@pytest.fixture
def webhook(stack):
    """The notices that reach the block custom-webhook/team."""
    notices = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            notices.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kind = stack.api.get("/block_types/slug/custom-webhook").json()["id"]
        (schema, *_) = stack.post(
            "/block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}}
        )
        data = {
            "name": "team",
            "url": f"http://127.0.0.1:{server.server_port}",
            "json_data": {"subject": "{{subject}}", "body": "{{body}}"},
        }
        block = {
            "name": "team",
            "data": data,
            "block_type_id": kind,
            "block_schema_id": schema["id"],
        }
        stack.post("/block_documents/", block)
        yield notices
        server.shutdown()


def test_prefect_deploy_accepts_prefect_yaml_and_failures_are_told(stack, webhook):
    said = enginesmith("deploy", "--notify", "custom-webhook/team", env=stack.env).stdout
    assert "sent to: custom-webhook/team" in said
    before = stack.post("/deployments/count")
    stack.prefect("--no-prompt", "deploy", "--all")
    assert stack.post("/deployments/count") == before

    # The worker loads the flow from the new deployment, and gets as far as reading its parameter.
    run = stack.start("no-such-recipe")
    assert stack.ending(run) == "FAILED"
    summary = stack.api.get("/artifacts/stages-no-such-recipe/latest").json()["data"]
    assert "'no-such-recipe' is neither a file" in summary
    (notice,) = until(lambda: webhook)
    assert notice["subject"] == "enginesmith: no-such-recipe ended Failed"
    assert "neither a file" in notice["body"]
    assert run["id"] in notice["body"]

    # A nightly that dies, and one that no worker takes, as the server comes to see them.
    stack.set_patience("enginesmith-late-runs", 10)
    nightly = f"/deployments/{stack.deployment('rebuild-all/nightly')}/create_flow_run"
    tomorrow = {"scheduled_time": (datetime.now(UTC) + timedelta(days=1)).isoformat()}
    for kind, name in (("SCHEDULED", "Late"), ("CRASHED", "Crashed")):
        run = stack.post(nightly, {"state": {"type": "SCHEDULED", "state_details": tomorrow}})
        state = {"type": kind, "name": name, "state_details": tomorrow}
        stack.post(f"/flow_runs/{run['id']}/set_state", {"state": state, "force": True})
    until(lambda: len(webhook) == 3, seconds=120)
    subjects = " ".join(notice["subject"] for notice in webhook)
    assert "has found no worker" in subjects
    assert "ended Crashed" in subjects
