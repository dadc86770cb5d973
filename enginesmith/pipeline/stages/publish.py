"""A passing candidate becomes a release, and the channel moves to it."""

from pathlib import Path
from typing import Any

from enginesmith.errors import GateError
from enginesmith.pipeline.candidate import Candidate
from enginesmith.pipeline.job import Job
from enginesmith.pipeline.plan import stage_key
from enginesmith.pipeline.progress import standing_release
from enginesmith.pipeline.reports import read_report, stage_timings, write_staged_report
from enginesmith.pipeline.stages.validate import require_pass
from enginesmith.registry import Details, Manifest
from enginesmith.store import Made, Record


def publish(job: Job) -> None:
    plan = job.plan
    if manifest := _reusable_release(job):
        job.note("publish", "cached")
        forced = job.options.forced_stages and plan.recipe.benchmark
        again = job.record("benchmark", Candidate.of(job).benchmark_key) if forced else None
        _check_speed(job, again.meta["result"] if again else manifest.benchmark)
    else:
        candidate = Candidate.of(job)
        validation = require_pass(job, candidate)
        with job.stage("publish"), job.store.lease("release", plan.keys["release"]):
            manifest = _reusable_release(job)
            job.note("publish", "cached" if manifest else "ran")
            manifest = manifest or _new_release(job, candidate, validation)
    with job.stage("publish"):
        job.channel = job.registry.advance(
            plan.name,
            job.options.channel,
            manifest,
            started_at=job.started_at,
            scheduled=job.options.scheduled,
        )
    job.release = manifest


def _reusable_release(job: Job) -> Manifest | None:
    manifest = standing_release(job)
    if manifest and job.options.forced_stages:
        same_files = manifest.keys["validation"] == Candidate.of(job).validation_key
        return manifest if same_files else None
    return manifest


def _new_release(job: Job, candidate: Candidate, validation: Record) -> Manifest:
    plan = job.plan
    if job.options.scheduled:
        _refuse_revoked_files(job, candidate)
    measured = job.record("benchmark", candidate.benchmark_key) if plan.recipe.benchmark else None
    benchmark = measured.meta["result"] if measured else None
    _check_speed(job, benchmark)
    timings = stage_timings(job, validate=validation, benchmark=measured)

    def render(out: Path) -> Made:
        # The verdict may have been reached under another name.
        report = read_report(job.store, validation).model_copy(update={"title": plan.name})
        write_staged_report(report, timings, out)
        return Made()

    report_key = stage_key(
        {"validation": validation.content, "timings": timings, "name": plan.name}
    )
    parts = candidate.parts | {
        "": job.store.produce("report", report_key, render, name=plan.name)[0]
    }
    if plan.licenses:
        parts["licenses"] = job.record("licenses", plan.licenses_key)
    if plan.serving:
        parts["triton-template"] = job.record("serving", candidate.serving_key)
    engine = parts["engine"].meta
    details = Details(
        target=plan.target,
        keys=plan.keys | {"validation": candidate.validation_key},
        inputs=plan.inputs,
        recipe=plan.recipe.model_dump(mode="json", exclude={"quantization": {"calibration"}}),
        sources={name: source.provenance for name, source in plan.sources.items()},
        limits=engine["engine"]["limits"],
        tokens=validation.meta["tokens"],
        adapters={name: {"key": plan.adapter_key(name)} for name in plan.adapters},
        environment=engine["environment"],
        validation=validation.meta["summary"],
        benchmark=benchmark,
        timings=timings,
        warnings=plan.warnings,
        records=_records(job, candidate),
    )
    return job.registry.publish(plan.name, plan.keys["release"], parts, details, replace=True)


def _refuse_revoked_files(job: Job, candidate: Candidate) -> None:
    """A new licence file, prompt or judge makes a new release key, but not a better engine."""
    files = {folder: record.files for folder, record in candidate.parts.items()}
    twin = job.registry.revoked_twin(job.plan.name, files)
    if twin and twin.revoked:
        raise GateError(
            f"The engine and adapters are those of {job.plan.name}@{twin.id[:12]}, which was "
            f"revoked: {twin.revoked.reason}. If they were not the reason, build it by hand once."
        )


def _records(job: Job, candidate: Candidate) -> dict[str, list[str]]:
    """What `gc` should keep, so that a small change to this recipe redoes little."""
    plan = job.plan
    return {
        "checkpoint": [part.checkpoint_key for part in plan.parts],
        "engine": [part.engine_key for part in plan.parts],
        "tokenizer": [part.tokenizer_key for part in plan.parts],
        "adapter": [plan.adapter_key(name) for name in plan.adapters],
        "source": [source.key for source in plan.worker_sources],
        "validation": [candidate.validation_key],
    }


def _check_speed(job: Job, measured: dict[str, Any] | None) -> None:
    plan = job.plan
    if not (measured and plan.recipe.benchmark):
        return
    from enginesmith.bench import BenchResult, check_speed

    current = job.registry.current_on_gpu(plan.name, job.options.channel, plan.target)
    baseline = current and current.benchmark
    with job.stage("benchmark"):
        check_speed(
            BenchResult.model_validate(measured),
            BenchResult.model_validate(baseline) if baseline else None,
            plan.recipe.benchmark,
        )
