"""The flow that runs one step of a build, meaning the stages that share a worker."""

from typing import Any

from prefect import flow

from enginesmith.fleet.handover import WorkerRunner
from enginesmith.fleet.token import load_hub_token
from enginesmith.pipeline.chain import stages_of
from enginesmith.pipeline.stage import Step
from enginesmith.pipeline.summary import StageResult
from enginesmith.startup import collect_garbage_rarely
from enginesmith.store import open_store
from enginesmith.tasks.reporting import failed, forward_logs
from enginesmith.tasks.retries import with_retries
from enginesmith.tasks.stages import Tasks


@flow(name="run-step", persist_result=False)
def run_step(step: Step, ticket: str, store: str) -> Any:
    """Run one step of a build on the pool that suits it. build-engine starts it, not a person."""
    collect_garbage_rarely()
    forward_logs()
    if step == "prepare":
        load_hub_token()
    opened = open_store(store)
    with opened.pins():
        runner = with_retries(lambda: WorkerRunner(opened, ticket, step))
        run, previous = Tasks(runner), list[StageResult]()
        with runner.keeping_failure():
            for stage in stages_of(runner.plan):
                if stage.step == step:
                    previous = [run(stage, *previous)]
                    with_retries(runner.send_results)
        if runner.failure:
            with_retries(runner.send_results)
        opened.trim_work_area()
    return runner.failure and failed(runner.failure, "The parent run's message has the cause.")
