"""Registers the flows with a Prefect server. prefect.yaml describes the same by hand."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from enginesmith.errors import InputError
from enginesmith.fleet.connection import RUN_SETTINGS
from enginesmith.fleet.notifications import AUTOMATIONS, automations, load_block
from enginesmith.fleet.placement import CPU_POOL
from enginesmith.flows.build import build_engine
from enginesmith.flows.nightly import rebuild_all
from enginesmith.flows.steps import run_step
from enginesmith.flows.tune import tune_recipe
from enginesmith.recipe.parsing import parse_yaml

# Workers run the installed package, so there is no code to pull. Without any step, though, Prefect
# copies the whole working directory before each run, and a container's may be `/`.
PULL_STEPS = [{"prefect.deployments.steps.set_working_directory": {"directory": "."}}]


@dataclass(frozen=True)
class Deployment:
    flow: Flow[..., Any]
    name: str
    pool: str
    parameters: dict[str, Any] = field(default_factory=dict)
    schedule: CronSchedule | None = None

    @property
    def entrypoint(self) -> str:
        return f"{self.flow.fn.__module__}.{self.flow.fn.__name__}"

    def __str__(self) -> str:
        return f"{self.flow.name}/{self.name}"


def deployments(
    gpu_pools: Sequence[str], cron: str, timezone: str, **parameters: Any
) -> list[Deployment]:
    """`parameters` are defaults for whichever flows take them."""
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValidationError as error:
        raise InputError(f"The schedule is not valid: {error.errors()[0]['msg']}") from None

    def defaults(flow: Flow[..., Any]) -> dict[str, Any]:
        given = {name: value for name, value in parameters.items() if value is not None}
        taken = given.keys() & flow.parameters.properties.keys()
        return {"use_pools": True, **{name: given[name] for name in taken}}

    return [
        Deployment(build_engine, "default", CPU_POOL, defaults(build_engine)),
        Deployment(rebuild_all, "nightly", CPU_POOL, defaults(rebuild_all), schedule),
        Deployment(tune_recipe, "default", CPU_POOL, defaults(tune_recipe)),
        *(Deployment(run_step, pool, pool) for pool in dict.fromkeys([CPU_POOL, *gpu_pools])),
    ]


def register(wanted: Sequence[Deployment], *, reschedule: bool) -> DeploymentResponse:
    """Create or update the deployments and the automations, and return the nightly as it now is.

    A deployment that exists keeps the parameters, and the schedule, that are not given anew.
    """
    (nightly,) = (deployment for deployment in wanted if deployment.flow is rebuild_all)
    with get_client(sync_client=True) as client:
        notify = None
        with suppress(ObjectNotFound):
            notify = client.read_deployment_by_name(str(nightly)).parameters.get("notify")
        notify = nightly.parameters.get("notify", notify)
        notices = automations(load_block(notify)._block_document_id) if notify else []
        for deployment in wanted:
            _ensure_pool(client, deployment.pool)
            _create(client, deployment, reschedule)
        _set_automations(client, notices)
        return client.read_deployment_by_name(str(nightly))


def _ensure_pool(client: SyncPrefectClient, name: str) -> None:
    try:
        client.read_work_pool(name)
    except ObjectNotFound:
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(
            WorkPoolCreate(name=name, type="process", base_job_template=template)
        )


def _create(client: SyncPrefectClient, deployment: Deployment, reschedule: bool) -> None:
    flow, schedule, parameters = deployment.flow, deployment.schedule, deployment.parameters
    schedules = [DeploymentScheduleCreate(schedule=schedule)] if schedule else []
    with suppress(ObjectNotFound):
        existing = client.read_deployment_by_name(str(deployment))
        parameters = existing.parameters | parameters
        if not (schedule and reschedule):
            kept = {"schedule", "active", "parameters", "slug"}
            schedules = [
                DeploymentScheduleCreate(**{name: getattr(each, name) for name in kept})
                for each in existing.schedules
            ]
    client.create_deployment(
        flow_id=client.create_flow(flow),
        name=deployment.name,
        description=(flow.description or "").partition("\n")[0],
        entrypoint=deployment.entrypoint,
        pull_steps=PULL_STEPS,
        work_pool_name=deployment.pool,
        job_variables={"env": RUN_SETTINGS},
        parameters={name: value for name, value in parameters.items() if value != ""},
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        enforce_parameter_schema=True,
        schedules=schedules,
    )


def _set_automations(client: SyncPrefectClient, notices: list[AutomationCore]) -> None:
    text = resources.files("enginesmith.fleet").joinpath("crashed-runs.yaml").read_text()
    crashed_runs = AutomationCore.model_validate(parse_yaml(text, "crashed-runs.yaml"))
    wanted = {automation.name: automation for automation in (crashed_runs, *notices)}
    for name in (crashed_runs.name, *AUTOMATIONS):
        existing = client.read_automations_by_name(name)
        if existing and name in wanted:
            client.update_automation(existing[0].id, wanted[name])
        elif existing:
            client.delete_automation(existing[0].id)
        elif name in wanted:
            client.create_automation(wanted[name])
