"""The judge stage."""

from functools import partial
from pathlib import Path
from typing import Any

from enginesmith.errors import GateError
from enginesmith.gate.report import Report
from enginesmith.pipeline.candidate import Candidate, StoredVerdicts
from enginesmith.pipeline.context import Context, Options
from enginesmith.pipeline.stage import Inputs, Output, Produced, Records, Stage, total_timing
from enginesmith.pipeline.stages.build import engine_key
from enginesmith.pipeline.stages.lora import Lora
from enginesmith.pipeline.stages.runtime import copy_logs, read_recording
from enginesmith.pipeline.upgrades import same_but_for_upgrade
from enginesmith.registry import Manifest
from enginesmith.store import Record, StageOutput, Store

JUDGED_BEFORE = "These same files were judged before. --revalidate judges them again."

# By the kind of a record, the stage under which reports and manifests show its cost.
_TIMED = {
    "tokenizer": "download",
    "checkpoint": "convert",
    "engine": "build",
    "weights": "package",
    "adapter": "lora",
    "validation": "validate",
    "benchmark": "benchmark",
}


class BlockedError(GateError):
    """The gate blocked a release. `report` holds its report and the runtimes' logs."""

    def __init__(self, message: str, report: Record | None = None) -> None:
        super().__init__(message)
        self.report = report


class Judge(Stage):
    """Judges the runtimes' answers against the original model, and blocks a wrong engine."""

    name = "validate"
    label = "judge"
    step = "validate"
    reads = ("download", "convert")
    decides_release = True

    @property
    def inputs(self) -> Inputs:
        plan = self.plan
        return {
            "engine": engine_key(plan.model),
            "draft": plan.draft and engine_key(plan.draft),
            "adapters": {name: Lora(plan, name).key for name in plan.adapters},
            "tokenizer": plan.model.tokenizer,
            "runtimes": sorted(plan.runtimes),
            "suite": plan.suite,
            "serving": plan.serving,
        }

    def outputs(self, records: Records) -> dict[str, Output]:
        if candidate := Candidate.if_complete(self.plan, records):
            return {"validation": Output("validation", candidate.key(self.inputs), self._judge)}
        return {}

    def is_forced(self, options: Options) -> bool:
        return options.checks_again

    def has_work(self, context: Context, records: Records) -> bool:
        return "validation" not in records

    def run(self, context: Context, records: Records) -> Produced:
        made, ran = super().run(context, records)
        validation = {**records, **made}["validation"]
        reason = None if passed(validation) else validation.meta["reason"]
        published = context.registry.record_verdict(
            self.plan.name, validation.key, reason, partial(self._was_judged_alike, records)
        )
        if reason is None:
            return Produced(made, ran)
        lines = [reason, *([] if ran else [JUDGED_BEFORE])]
        lines += [
            f"{self.plan.name}@{release[:12]} holds these files: consider `enginesmith revoke`."
            for release in published
        ]
        raise BlockedError("\n".join(lines), validation)

    def _was_judged_alike(self, records: Records, release: Manifest) -> bool:
        """Whether a release holds these files, and passed the same checks under an older gate."""
        parts = Candidate(self.plan, records).parts
        earlier = {self.name: release.inputs.get(self.name, {})}
        return same_but_for_upgrade(earlier, {self.name: self.inputs}) and all(
            folder in release.parts and release.parts[folder].files == record.files
            for folder, record in parts.items()
        )

    def _judge(self, context: Context, records: Records, out: Path) -> StageOutput:
        from enginesmith.gate.run import judge_recordings

        store, candidate = context.store, Candidate(self.plan, records)
        environment = context.toolchain.measure(self.plan.ranks, to_build=False)
        stored = {n: r for n in self.plan.runtimes if (r := records.get(f"recordings/{n}"))}
        recordings = {name: read_recording(store, record) for name, record in stored.items()}
        with candidate.gate_job(context) as job:
            report = judge_recordings(job, recordings, StoredVerdicts(context))
            write_timed_report(report, records, out)
            for folder in (*map(store.materialize, stored.values()), job.workdir):
                copy_logs(folder, out / "logs")
            described = ("end_ids", "pad_id", "bos_id", "adds_bos")
            tokens = {name: getattr(job.tokens, name) for name in described}
        made = StageOutput(
            meta={
                "verdict": report.verdict,
                "reason": report.reason(),
                "summary": report.summary() | {"environment": environment},
                "tokens": tokens,
                "timing": _recording_timing(list(stored.values())),
            }
        )
        if report.verdict == "could_not_run":
            # Kept for people to read, under a kind that is never looked up as a verdict.
            kept = store.put("report", candidate.key(self.inputs), out, made, replace=True)
            raise BlockedError(report.reason(), kept)
        return made


def _recording_timing(recordings: list[Record]) -> dict[str, float]:
    """Add up what the runtimes cost, counting once the time in which they ran side by side."""
    total = total_timing([record.meta["timing"] for record in recordings])
    ends = [record.created_at.timestamp() for record in recordings]
    starts = [r.created_at.timestamp() - r.meta["timing"]["wall_seconds"] for r in recordings]
    span = max(ends, default=0) - min(starts, default=0)
    return total | {"wall_seconds": round(min(total["wall_seconds"], span), 2)}


def passed(validation: Record) -> bool:
    """Return whether a stored validation lets its files be published."""
    return bool(validation.meta["verdict"] == "passed")


def timed_records(records: Records) -> list[Record]:
    """Return the records whose timings add up to a run's cost, with nothing counted twice."""
    return [
        record for record in records.values() if record.kind in _TIMED and "timing" in record.meta
    ]


def stage_timings(records: Records) -> dict[str, dict[str, Any]]:
    """Return what making each stage's files cost, also where an earlier run paid it."""
    return {
        stage: total_timing(timings)
        for kind, stage in _TIMED.items()
        if (timings := [r.meta["timing"] for r in records.values() if r.kind == kind])
    }


def write_timed_report(report: Report, records: Records, out: Path) -> None:
    """Write report.json and report.html, with what the stages behind `records` cost."""
    from enginesmith.gate.render import write_report

    write_report(report.model_copy(update={"stages": stage_timings(records)}), out)


def read_report(store: Store, record: Record) -> Report:
    """Return the gate's report from a record that holds one."""
    return Report.model_validate_json((store.materialize(record) / "report.json").read_bytes())
