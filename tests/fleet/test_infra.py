"""Each file under infra/ against its own validator. Nothing here starts a container."""

import asyncio
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from enginesmith.fleet.placement import job_variables
from infra.stack import services, topology
from tests.support.kubernetes import POOLS, objects, pool_template

ROOT = Path(__file__).parents[2]
INFRA = ROOT / "infra"
KUBERNETES = "1.32"

pytestmark = pytest.mark.integration


def rendered_job(pool, variables):
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.client.schemas.objects import FlowRun
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    template = pool_template(pool)
    WorkPoolCreate(name=pool, type="kubernetes", base_job_template=template)
    configuration = asyncio.run(
        KubernetesWorkerJobConfiguration.from_template_and_values(template, variables)
    )
    configuration.prepare_for_flow_run(FlowRun(flow_id=uuid.uuid4(), name="build llama"))
    job = configuration.job_manifest
    # Prefect insists on these two in the pod's spec, where Kubernetes drops them.
    for misplaced in ("parallelism", "completions"):
        del job["spec"]["template"]["spec"][misplaced]
    job["metadata"]["name"] = "generated"
    kubernetes_validate.validate(job, KUBERNETES, strict=True)
    return job


def pod_of(owner):
    return owner["spec"]["template"]["spec"]


def named_by(pod):
    """The kind and name of each object that must exist before this pod can start."""
    sources = [source for each in pod["containers"] for source in each.get("envFrom", [])]
    volumes = [volume for volume in pod.get("volumes", []) if "configMap" in volume]
    return {
        ("ServiceAccount", pod["serviceAccountName"]),
        *(("Secret", source["secretRef"]["name"]) for source in sources),
        *(("ConfigMap", volume["configMap"]["name"]) for volume in volumes),
    }


@pytest.mark.usefixtures("prefect_server")
def test_pool_templates_turn_a_steps_needs_into_a_valid_job(llama_70b):
    variables = job_variables(llama_70b, "validate")
    pod = pod_of(rendered_job("a100", variables))
    (container,) = pod["containers"]
    assert container["image"] == "enginesmith:tensorrt_llm-1.2.1"
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 4
    assert container["resources"]["requests"]["ephemeral-storage"] == f"{variables['disk_gib']}Gi"
    assert pod["nodeSelector"] == {"enginesmith/gpu": "A100-80GB"}
    assert pod["activeDeadlineSeconds"] == variables["timeout_seconds"]

    pod = pod_of(rendered_job("cpu", job_variables(llama_70b, "prepare")))
    assert "activeDeadlineSeconds" in pod
    assert "activeDeadlineSeconds" not in pod_of(rendered_job("cpu", {}))


@pytest.mark.usefixtures("prefect_server")
def test_every_object_that_a_job_or_a_worker_names_is_shipped():
    shipped = objects()
    for each in shipped.values():
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    workers = shipped["Deployment", "prefect-workers"]
    for owner in [workers, *(rendered_job(pool, {}) for pool in POOLS)]:
        namespace = owner["metadata"]["namespace"]
        assert ("Namespace", namespace) in shipped
        for name in named_by(pod_of(owner)):
            assert shipped[name]["metadata"]["namespace"] == namespace
    served = [container["args"][-1] for container in pod_of(workers)["containers"]]
    assert served == [f"--pool={pool}" for pool in POOLS]


def test_the_init_container_example_is_valid_and_its_options_exist():
    from typer.main import get_command

    from enginesmith.cli.app import app

    shipped = objects("serving.yaml")
    for each in shipped.values():
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    pod = pod_of(shipped["Deployment", "llama"])
    assert named_by(pod) <= shipped.keys()
    name, *arguments = pod["initContainers"][0]["args"]
    assert get_command(app).commands[name].make_context(name, arguments).params["allow_stale"]


def test_the_compose_file_keeps_to_loopback_and_builds_each_image_once():
    passwords = dict.fromkeys(["POSTGRES_PASSWORD", "PREFECT_PASSWORD", "S3_PASSWORD"], "password")
    command = ["docker-compose", "--file", INFRA / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, env=os.environ | passwords))["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert [n for n, s in services.items() if "HF_TOKEN" in s["environment"]] == ["cpu-worker"]
    built = [service["image"] for service in services.values() if "build" in service]
    ours = {s["image"] for s in services.values() if s["image"].startswith("enginesmith:")}
    assert sorted(built) == sorted(ours)


def test_prefect_yaml_and_the_deploy_command_agree():
    from enginesmith.flows.deployments import PULL_STEPS, deployments

    project = yaml.safe_load((ROOT / "prefect.yaml").read_text())
    assert project["pull"] == PULL_STEPS
    written = project["deployments"]
    assert [
        (d["name"], d["entrypoint"], d["work_pool"]["name"], d.get("parameters", {}))
        for d in written
    ] == [
        (d.name, d.entrypoint, d.pool, d.parameters)
        for d in deployments(["a100"], "0 2 * * *", "UTC")
    ]


def test_the_stack_says_where_its_ui_is(tmp_path):
    """A stack whose services are all running is left as it is, so these need only wait."""
    (tmp_path / "settings.json").write_text('{"PREFECT_API_URL": "http://127.0.0.1:4321/api"}')
    try:
        for name in ["prefect", "s3", *topology.WORKERS.values()]:
            services.start(tmp_path, name, ["sleep", "600"], os.environ)
        command = [sys.executable, "-m", "infra.stack", "up", "--folder", tmp_path]
        said = subprocess.check_output(command, cwd=ROOT, text=True)
    finally:
        services.stop_all(tmp_path)
    assert "UI is at http://127.0.0.1:4321\n" in said
