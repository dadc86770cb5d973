"""The gate, run on exactly the files that would be published."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from enginesmith.engine.runtime import Bundle
from enginesmith.errors import GateError
from enginesmith.gate.job import GateJob
from enginesmith.gate.report import Report
from enginesmith.pipeline.candidate import Candidate
from enginesmith.pipeline.folders import original_files
from enginesmith.pipeline.job import Job
from enginesmith.pipeline.plan import stage_key
from enginesmith.pipeline.progress import passed
from enginesmith.pipeline.reports import stage_timings, write_staged_report
from enginesmith.sources.source import Source
from enginesmith.store import Made, Record


def validate(job: Job) -> None:
    with job.stage("validate"):
        candidate = Candidate.of(job)
        serving = _serving_template(job, candidate) if job.plan.serving else None

    def judge(out: Path) -> Made:
        environment = job.toolchain.measure(job.plan.ranks, to_build=False)
        with candidate.bundle() as bundle, job.store.scratch() as workdir:
            if serving:
                bundle.triton_template_dir.symlink_to(job.store.materialize(serving))
            report = _run_gate(job, candidate, bundle, workdir)
            write_staged_report(report, stage_timings(job), out)
            _keep_logs(workdir, out / "logs")
            meta = {
                "verdict": report.verdict,
                "reason": report.reason(),
                "summary": report.summary() | {"environment": environment},
                "tokens": _describe_tokens(bundle),
            }
        if report.verdict == "could_not_run":
            # Kept for people to read, under a kind that is never looked up as a verdict.
            key = candidate.validation_key
            job.report = job.store.put("report", key, out, Made(meta=meta), replace=True)
            raise GateError(f"Nothing was published. {report.reason()}")
        return Made(meta=meta)

    job.produce("validate", "validation", candidate.validation_key, judge, gpus=job.plan.ranks)
    job.redo.discard("validate")
    require_pass(job, candidate)


def require_pass(job: Job, candidate: Candidate) -> Record:
    job.report = validation = job.record("validation", candidate.validation_key)
    if passed(validation):
        return validation
    message = f"Nothing was published. {validation.meta['reason']}"
    if job.states.get("validate") != "ran":
        message += "\nThese same files were judged before. --revalidate judges them again."
    elif published := job.registry.find(job.plan.name, job.plan.keys["release"]):
        release = f"{job.plan.name}@{published.id[:12]}"
        message += f"\n{release} came from the same inputs: consider `enginesmith revoke`."
    job.note("validate", "failed")
    raise GateError(message)


def _serving_template(job: Job, candidate: Candidate) -> Record:
    from enginesmith.serving.repository import write_template

    def make(out: Path) -> Made:
        draft_tokens = job.plan.model.request.draft_tokens
        with candidate.bundle() as bundle:
            write_template(bundle, job.plan.recipe.serving, out, draft_tokens=draft_tokens)
        return Made()

    return job.store.produce("serving", candidate.serving_key, make, name=job.plan.name)[0]


def _run_gate(job: Job, candidate: Candidate, bundle: Bundle, workdir: Path) -> Report:
    from enginesmith.gate.run import run_gate

    plan = job.plan
    with ExitStack() as stack:

        def original(source: Source) -> Path:
            return stack.enter_context(original_files(job, source))

        def checkpoint() -> Path:
            return job.folder("checkpoint", plan.model.checkpoint_key)

        has_checkpoint = job.store.lookup("checkpoint", plan.model.checkpoint_key)
        gate_job = GateJob(
            bundle=bundle,
            runtimes=job.runtimes,
            settings=plan.recipe.gate,
            model_dir=original(plan.model.source),
            adapters={name: original(source) for name, source in plan.adapters.items()},
            merged=[original(source) for source in plan.model.merged],
            workdir=workdir,
            digests=candidate.digests | {"serving": stage_key({"serving": plan.serving})},
            checkpoint=checkpoint if has_checkpoint else None,
            draft_tokenizer=job.folder("tokenizer", plan.draft.tokenizer_key)
            if plan.draft
            else None,
            reproduce=job.options.reproduce,
            title=plan.name,
        )
        return run_gate(gate_job, _StoredVerdicts(job))


class _StoredVerdicts:
    def __init__(self, job: Job) -> None:
        self._store, self._ignore = job.store, "validate" in job.redo

    def get(self, key: str) -> dict[str, Any] | None:
        record = None if self._ignore else self._store.lookup("verdict", key)
        return record.meta if record else None

    def put(self, key: str, verdict: dict[str, Any]) -> None:
        self._store.put("verdict", key, None, Made(meta=verdict), replace=True)


def _keep_logs(workdir: Path, out: Path) -> None:
    for log in workdir.rglob("*.log"):
        kept = out / log.relative_to(workdir)
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(log, kept)


def _describe_tokens(bundle: Bundle) -> dict[str, Any]:
    from enginesmith.model.tokens import load_tokens

    tokens = load_tokens(bundle.tokenizer_dir)
    return {name: getattr(tokens, name) for name in ("end_ids", "pad_id", "bos_id", "adds_bos")}
