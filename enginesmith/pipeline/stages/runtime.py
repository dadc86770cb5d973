"""The stage that runs the gate's requests in one runtime."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from enginesmith.engine.runtime import Recording
from enginesmith.gate.settings import GateSettings
from enginesmith.machine import free_memory_bytes
from enginesmith.pipeline.candidate import Candidate, StoredVerdicts
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.stage import Inputs, Output, Produced, Records, Stage, stage_key
from enginesmith.registry.manifest import TRITON_TEMPLATE_FOLDER
from enginesmith.runtimes import load_runtime
from enginesmith.store import Record, StageOutput, Store
from enginesmith.toolchains.estimates import Estimate

_RECORDING_FILE = "recording.json"
_SMALL_PARAMETERS = 500e6


@dataclass(frozen=True)
class RunRuntime(Stage):
    """Records one runtime's answers to those of the gate's requests that have no verdict yet."""

    runtime: str

    name = "validate"
    step = "validate"
    reads = ("download", "convert", "build", "package", "lora")

    @property
    def label(self) -> str:
        return f"run {self.runtime}"

    @property
    def resources(self) -> Estimate:
        needs = super().resources  # its timeout leaves room for getting the files
        seconds = needs.timeout_seconds + self.plan.recipe.gate.timeout_seconds
        return needs.model_copy(update={"timeout_seconds": seconds})

    @property
    def inputs(self) -> Inputs:
        return {}  # they are the judge's

    def outputs(self, records: Records) -> dict[str, Output]:
        """The recording is not listed: its key holds the requests, which take a tokenizer."""
        candidate = Candidate.if_complete(self.plan, records)
        if not (candidate and load_runtime(self.runtime, self.plan.target).serves_repository):
            return {}
        key = candidate.key({"serving": self.plan.serving})
        return {TRITON_TEMPLATE_FOLDER: Output("serving", key, _write_repository, published=True)}

    def can_overlap(self, context: Context, count: int) -> bool:
        """A small engine on a CPU leaves cores idle while it starts, and while its ranks meet.

        An engine on a GPU takes all its memory, and a pool's worker is sized for one runtime.
        """
        plan = self.plan
        # Sharing the cores slows each runtime, which a shortened timeout does not allow for.
        is_hurried = plan.recipe.gate.timeout_seconds < GateSettings().timeout_seconds
        if plan.on_gpu or context.options.use_pools or is_hurried:
            return False
        is_small = sum(p.request.model.parameter_count for p in plan.parts) <= _SMALL_PARAMETERS
        return is_small and count * self.resources.memory_bytes <= free_memory_bytes()

    def has_work(self, context: Context, records: Records) -> bool:
        return "validation" not in records or super().has_work(context, records)

    def run(self, context: Context, records: Records) -> Produced:
        repository, wrote = super().run(context, records)
        if "validation" in records:
            return Produced(repository, wrote)
        recording, recorded = self._record(context, {**records, **repository})
        return Produced({**repository, **recording}, wrote or recorded)

    def _record(self, context: Context, records: Records) -> Produced:
        from enginesmith.gate.run import pending_groups, record_answers

        context.toolchain.measure(self.plan.ranks, to_build=False)
        with Candidate(self.plan, records).gate_job(context) as job:
            runtime = next(each for each in job.runtimes if each.name == self.runtime)
            groups = pending_groups(job, runtime, StoredVerdicts(context))
            if not any(group.batches for group in groups.values()):
                return Produced({}, ran=False)

            def record(_context: Context, _records: Records, out: Path) -> StageOutput:
                recording = record_answers(job, runtime, list(groups.values()))
                (out / _RECORDING_FILE).write_text(recording.model_dump_json(), encoding="utf-8")
                copy_logs(job.workdir, out)
                answered = sum(answer.finish_reason != "error" for answer in recording.answers)
                asked = sum(len(group.requests) for group in groups.values())
                return StageOutput(meta={"complete": answered == asked and not recording.failure})

            key = stage_key({"verdicts": sorted(groups)})
            # An error may have been the machine's fault, so that recording is never reused.
            earlier = context.store.lookup("recording", key)
            again = context.options.checks_again or bool(earlier and not earlier.meta["complete"])
            output = Output("recording", key, record)
            return self.produce(context, records, {f"recordings/{self.runtime}": output}, again)


def read_recording(store: Store, record: Record) -> Recording:
    """Return the answers that a `RunRuntime` stored."""
    return Recording.model_validate_json((store.materialize(record) / _RECORDING_FILE).read_bytes())


def copy_logs(source: Path, out: Path) -> None:
    """Copy every *.log under `source` to the same place under `out`."""
    for log in source.rglob("*.log"):
        kept = out / log.relative_to(source)
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(log, kept)


def _write_repository(context: Context, records: Records, out: Path) -> StageOutput:
    from enginesmith.serving.repository import write_template

    plan = context.plan
    with Candidate(plan, records).bundle(context.store) as bundle:
        draft_tokens = plan.model.request.draft_tokens
        write_template(bundle, plan.recipe.serving, out, draft_tokens=draft_tokens)
    return StageOutput()
