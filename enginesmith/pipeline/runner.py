"""Runs the stages of one plan in this process, and keeps their results."""

import logging
import os
import shlex
import socket
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from enginesmith.errors import EnginesmithError
from enginesmith.hashing import key_of
from enginesmith.pipeline.chain import keys_of, stages_of
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.preflight import check_machine, check_tokenizer
from enginesmith.pipeline.progress import Progress, read_progress, reasons_to_run
from enginesmith.pipeline.stage import Produced, Records, Stage, Step
from enginesmith.pipeline.stages.judge import BlockedError, timed_records
from enginesmith.pipeline.stages.publish import Publication, TooSlowError, publish
from enginesmith.pipeline.summary import Failure, RunSummary, StageResult
from enginesmith.redaction import redact

log = logging.getLogger(__name__)

_KEPT_LOG_LINES = 500
_stage_log: ContextVar[deque[str]] = ContextVar("stage_log")


class _ToStageLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (lines := _stage_log.get(None)) is not None:
            lines.append(redact(self.format(record)))


logging.getLogger("enginesmith").addHandler(_ToStageLog())


class Runner:
    """The bookkeeping of one run. The flow decides the order, and the stages do the work."""

    def __init__(self, context: Context, run_id: str | None = None) -> None:
        self.context, self.plan = context, context.plan
        self.id = run_id or uuid.uuid4().hex[:12]
        self.worker = os.environ.get("PREFECT__WORKER_NAME") or socket.gethostname()
        self.results: dict[str, StageResult] = {}
        self.progress: Progress | None = None
        self.publication: Publication | None = None
        self.failure: Failure | None = None
        self._reasons: dict[str, list[str]] = {}
        self._step: Step | None = None
        self._in_step = ExitStack()
        self._saved = False

    @property
    def finished(self) -> list[str]:
        """The labels of the stages that this run has done itself."""
        return [label for label, result in self.results.items() if result.state == "ran"]

    @property
    def passed_stages(self) -> list[str]:
        """The labels of the stages that this run is past, whoever did their work."""
        return [label for label, result in self.results.items() if not result.failure]

    def start(self) -> bool:
        """Find the stages that have work, check that it can be done, and return whether any has."""
        self.leave_step()
        self.progress = read_progress(self.context, self.passed_stages)
        pending = self.progress.pending
        if not self.progress.release:
            self._reasons = reasons_to_run(self.context)
        if any(stage.name == "validate" for stage in pending):
            check_tokenizer(self.context.plan, self.context.store)
        if not self.context.options.use_pools:
            check_machine(self.context, pending)
        return bool(pending)

    def complete(self, run_flow: Callable[["Runner"], object]) -> RunSummary:
        """Call `run_flow` if any stage has work. Otherwise finish with no Prefect and no GPU."""
        with self.keeping_failure():
            if self.start():
                run_flow(self)
                return self.summary
            results = [checked(self.execute(stage, ())) for stage in stages_of(self.plan)]
            if not self.context.options.candidate:
                checked(self.publish(results))
            if self.finished:  # the run that left only publishing to do may have been killed
                self.context.store.trim_work_area()
        # A night on which nothing changed must not take the place of the last real run.
        if self.results and (self.failure or self.finished or not self.context.options.scheduled):
            self.save()
        elif self.failure and not self._saved and not self.context.options.candidate:
            self.summary.save_refusal(self.context.store)
        return self.summary

    def save(self) -> None:
        """Store the summary for `enginesmith report`, and name that command in a failure."""
        if self._saved:
            return
        store, self._saved = self.context.store, True
        try:
            self.summary.save(store, as_last=not self.context.options.candidate)
        except EnginesmithError as error:  # the store may be why the run failed
            log.warning("The run's summary was not stored: %s", error)
            return
        if self.failure:
            command = ["enginesmith", "report", self.plan.name, "--run", self.id]
            hint = f"Report and logs: {shlex.join([*command, '--store', store.location])}"
            previous, channel = self.context.previous_release, self.context.options.channel
            stays = f", and {channel} stays at {self.plan.name}@{previous[:12]}" if previous else ""
            what = "This variant was not" if self.plan.recipe.variant else "Nothing was"
            message = f"{self.failure.message}\n{what} published{stays}. {hint}"
            if self.context.options.candidate:
                message = f"{self.failure.message}\n{hint}"
            self.failure = self.failure.model_copy(update={"message": message})

    def enter_step(self, step: Step) -> None:
        """Wait for any other run that is doing the same step, so that its work is done once."""
        if step == self._step:
            return
        self.leave_step()
        if self.has_work(step):
            inputs = [stage.inputs for stage in stages_of(self.plan) if stage.step == step]
            self._in_step.enter_context(self.context.store.lease("step", key_of([step, inputs])))
            self.progress = read_progress(self.context, self.passed_stages)
        self._step = step

    def leave_step(self) -> None:
        self._step = None
        self._in_step.close()

    def has_work(self, step: Step) -> bool:
        return bool(self.progress and any(stage.step == step for stage in self.progress.pending))

    def timeout_seconds(self, stage: Stage) -> float | None:
        """Return how long `execute` may take for a stage."""
        return stage.resources.timeout_seconds

    def execute(self, stage: Stage, needs: Iterable[StageResult]) -> StageResult:
        """Run a stage on the results that it needs. A failure is returned, not raised."""
        progress, given = self.progress, records_of(needs)
        assert progress is not None

        def work() -> Produced:
            if progress.release:
                return Produced({}, ran=False)
            records = {**progress.records, **given}
            made, ran = stage.run(self.context, records)
            stored = {role: records[role] for role in stage.outputs(records) if role in records}
            return Produced({**given, **stored, **made}, ran)

        return self._attempt(stage.name, stage.label, work)

    def publish(self, needs: Iterable[StageResult]) -> StageResult:
        """Run the last stage. A failure is returned, not raised."""

        def work() -> Produced:
            self.publication = publish(self.context, records_of(needs))
            return Produced({}, self.publication.is_new)

        return self._attempt("publish", "publish", work)

    def keep(self, result: StageResult) -> StageResult:
        """Note a result. A stage that ran in an earlier pass of this run still counts as run."""
        earlier = self.results.get(result.label)
        if earlier and (earlier.state, result.state) == ("ran", "cached"):
            result = earlier.model_copy(update={"records": result.records})
        elif result.state != "cached":
            result = result.model_copy(
                update={"reasons": tuple(self._reasons.get(result.name, ()))}
            )
        self.results[result.label] = result
        return result

    @contextmanager
    def keeping_failure(self) -> Iterator[None]:
        """Put an expected error into the summary instead of raising it, and leave the step."""
        try:
            yield
        except EnginesmithError as error:
            self.failure = Failure.of(error)
        finally:
            self.leave_step()

    @property
    def summary(self) -> RunSummary:
        """The run so far. A stage that was not reached is `skipped`, or `cached` if it is."""
        stages, progress, publication = stages_of(self.plan), self.progress, self.publication
        idle = set() if progress is None else {s.label for s in stages if s not in progress.pending}
        names = {stage.label: stage.name for stage in stages} | {"publish": "publish"}
        results = [
            self.results.get(label)
            or StageResult(name=name, label=label, state="cached" if label in idle else "skipped")
            for label, name in names.items()
        ]
        judged = self.results["judge"].records if "judge" in self.results else {}
        records = {**(progress.records if progress else {}), **records_of(self.results.values())}
        measured = records.get("benchmark")
        return RunSummary(
            id=self.id,
            name=self.plan.name,
            variant=self.plan.recipe.variant,
            started_at=self.context.started_at,
            target=self.plan.target,
            keys=keys_of(self.plan),
            warnings=self.plan.warnings,
            results=tuple(result.model_copy(update={"records": {}}) for result in results),
            release=publication.release.id if publication else None,
            previous_release=self.context.previous_release,
            channel=self.context.options.channel,
            channel_outcome=publication.channel if publication else None,
            report=judged.get("validation"),
            benchmark=measured.meta["result"] if measured else None,
            timings={record.key: record.meta["timing"] for record in timed_records(records)},
            failure=self.failure,
        )

    def _attempt(self, name: str, label: str, work: Callable[[], Produced]) -> StageResult:
        lines, start = deque[str](maxlen=_KEPT_LOG_LINES), time.monotonic()
        listening, failure = _stage_log.set(lines), None
        try:
            records, ran = work()
        except Exception as error:
            if not isinstance(error, EnginesmithError):
                log.exception("%s met an error that enginesmith does not expect", label)
            if isinstance(error, TooSlowError):
                name = label = "benchmark"
            report = error.report if isinstance(error, BlockedError) else None
            records, ran, failure = (
                {"validation": report} if report else {},
                True,
                Failure.of(error),
            )
        finally:
            _stage_log.reset(listening)
        result = StageResult(
            name=name,
            label=label,
            state="failed" if failure else "ran" if ran else "cached",
            worker=self.worker if ran else None,
            seconds=round(time.monotonic() - start, 1) if ran else None,
            records=dict(records),
            failure=failure,
            log="\n".join(lines),
        )
        return self.keep(result)


def checked(result: StageResult) -> StageResult:
    """Return the result, or raise the error of a stage that failed."""
    if result.failure:
        raise result.failure.error()
    return result


def records_of(results: Iterable[StageResult]) -> Records:
    """Return all the records that these results hold, by role."""
    return {role: record for result in results for role, record in result.records.items()}
