"""The gate's report, with what each stage cost."""

from pathlib import Path
from typing import Any

from enginesmith.gate.report import Report
from enginesmith.pipeline.job import Job
from enginesmith.store import Record, Store


def stage_timings(job: Job, **later: Record | None) -> dict[str, dict[str, Any]]:
    """What making each stage's files cost, also where an earlier run paid it."""
    plan, find = job.plan, job.store.lookup
    records = {
        "download": [find("tokenizer", part.tokenizer_key) for part in plan.parts],
        "convert": [find("checkpoint", part.checkpoint_key) for part in plan.parts],
        "build": [find("engine", part.engine_key) for part in plan.parts],
        "lora": [find("adapter", plan.adapter_key(name)) for name in plan.adapters],
    } | {stage: [record] for stage, record in later.items()}
    return {
        stage: {
            unit: round(sum(timing[unit] for timing in timings), 2)
            for unit in ("wall_seconds", "gpu_seconds")
        }
        for stage, found in records.items()
        if (timings := [record.meta["timing"] for record in found if record])
    }


def write_staged_report(report: Report, timings: dict[str, dict[str, Any]], out: Path) -> None:
    from enginesmith.gate.render import write_report

    write_report(report.model_copy(update={"stages": timings}), out)


def read_report(store: Store, record: Record) -> Report:
    return Report.model_validate_json((store.materialize(record) / "report.json").read_bytes())
