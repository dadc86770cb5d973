"""Runs the jobs of Kubernetes pools as processes, since tests can start no container.

prefect-kubernetes renders each job. Its command, environment, working directory and mounts are
then read from the job, the objects in infra/kubernetes/fleet.yaml and the image's Dockerfile.
"""

import asyncio
import json
import os
import re
import shlex
import subprocess
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import yaml

INFRA = Path(__file__).parents[2] / "infra"
POOLS = ["cpu", "a100"]
NOBODY = 65534


def objects(file="fleet.yaml"):
    """The objects in a file of infra/kubernetes, by kind and name."""
    documents = yaml.safe_load_all((INFRA / "kubernetes" / file).read_text())
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def pool_template(pool):
    return json.loads((INFRA / "kubernetes" / f"{pool}-pool.json").read_text())


@contextmanager
def pools():
    """Creates the pools from their templates, on a Prefect server that other tests share."""
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectNotFound

    with get_client(sync_client=True) as client:
        for pool in POOLS:
            with suppress(ObjectNotFound):
                client.delete_work_pool(pool)
            client.create_work_pool(
                WorkPoolCreate(name=pool, type="kubernetes", base_job_template=pool_template(pool))
            )
        try:
            yield
        finally:
            for pool in POOLS:
                client.delete_work_pool(pool)


def image_settings(image):
    """The environment and the working directory that an image's Dockerfile sets."""
    name = "cpu" if image.endswith(":cpu") else "gpu"
    text = (INFRA / "docker" / f"{name}.Dockerfile").read_text().replace("\\\n", " ")
    pairs = shlex.split(" ".join(re.findall(r"^ENV (.*)", text, re.MULTILINE)))
    directories = re.findall(r"^WORKDIR (.*)", text, re.MULTILINE)
    return dict(pair.split("=", 1) for pair in pairs), ["/", *directories][-1]


class Node:
    """Gives each pod a root folder of its own under `folder`, and runs it as a plain user."""

    def __init__(self, folder, image_environment, secret, recipes):
        self.folder, self.image_environment = folder, image_environment
        self.secret, self.recipes = secret, recipes
        self.pods = {}  # by flow run: its pool, and its process

    def run_until_done(self, flow_run_id):
        """Start every run that becomes due on the pools, until this one ends. Returns its state."""
        from prefect import get_client

        try:
            with get_client(sync_client=True) as client:
                while flow_run_id not in self.pods or self.pods[flow_run_id][1].poll() is None:
                    for pool in POOLS:
                        for run_id, job in asyncio.run(_due_jobs(pool)):
                            self.pods[run_id] = pool, self._start(job, self.folder / str(run_id))
                    time.sleep(1)
                return client.read_flow_run(flow_run_id).state
        finally:
            for _, process in self.pods.values():
                process.terminate()
                process.wait()

    def _start(self, job, root):
        pod = job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        environment, directory = image_settings(container["image"])
        environment = {"HOME": "/home/enginesmith"} | environment
        for source in container["envFrom"]:
            environment |= objects()["Secret", source["secretRef"]["name"]]["stringData"]
        environment |= self.secret | {each["name"]: each["value"] for each in container["env"]}
        environment.pop("PREFECT_HOME", None)  # the tests' own; the shipped workers set none

        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        mounts = {"/home/enginesmith": {}} | mounts
        for path, volume in mounts.items():
            (inside := root / path[1:]).mkdir(parents=True)
            if "configMap" in volume:
                for recipe in self.recipes:
                    (inside / recipe.name).write_bytes(recipe.read_bytes())
            else:
                inside.chmod(0o777)
        # Like a container's, this root holds things that cannot be copied.
        os.mkfifo(root / "dev" / "console")
        for name, value in environment.items():
            environment[name] = f"{root}{value}" if value in mounts else value
        return subprocess.Popen(
            [*_as_plain_user(), *container["args"]],
            env=self.image_environment | environment,
            cwd=root / container.get("workingDir", directory)[1:],
        )


def _as_plain_user():
    """Root becomes nobody, who may still read root's files: Python itself may be among them."""
    if os.geteuid():
        return []
    user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return ["setpriv", *user, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


async def _due_jobs(pool):
    """Claims the pool's due runs as a worker does, and renders a job for each."""
    from prefect import get_client
    from prefect.states import Pending
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    jobs = []
    async with get_client() as client:
        work_pool = await client.read_work_pool(pool)
        for due in await client.get_scheduled_flow_runs_for_work_pool(
            pool, None, datetime.now(UTC)
        ):
            await client.set_flow_run_state(due.flow_run.id, Pending())
            configuration = await KubernetesWorkerJobConfiguration.resolve_for_flow_run(
                due.flow_run, client=client, work_pool=work_pool, worker_name=pool
            )
            jobs.append((due.flow_run.id, configuration.job_manifest))
    return jobs
