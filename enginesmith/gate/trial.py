"""The gate's heavy work. The reference and an engine are never in memory together."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from enginesmith.engine.runtime import Bundle, Recording, Runtime
from enginesmith.errors import EnginesmithError
from enginesmith.files import write_json
from enginesmith.gate import suite
from enginesmith.gate.causes import finding
from enginesmith.gate.conduct import Vocabulary
from enginesmith.gate.diagnosis import Subject
from enginesmith.gate.examination import examine, not_judged, with_failed_exit
from enginesmith.gate.job import GateJob
from enginesmith.gate.reference import Reference, ReferenceFailure
from enginesmith.gate.report import GroupResult, Sample
from enginesmith.gate.scores import Precision
from enginesmith.gate.suite import Group
from enginesmith.gate.wording import pieces
from enginesmith.model.tokens import Tokens, load_tokens
from enginesmith.redaction import redact

logger = logging.getLogger(__name__)

Results = dict[str, dict[str, GroupResult]]
"""By runtime, then by group."""

# These happen before or after the engine computes, so the checkpoint cannot be to blame.
_AROUND_THE_ENGINE = {
    *("bos_missing", "bos_doubled", "other_tokenizer", "prompt_truncated", "prompt_echoed"),
    *("early_stop", "wrong_eos"),
}
_REFERENCE_ANSWERS = 3
_REFERENCE_ANSWER_TOKENS = 32


class Trial:
    def __init__(self, job: GateJob, tokens: Tokens) -> None:
        self._job = job
        engine = job.bundle.engine
        draft = load_tokens(job.draft_tokenizer) if job.draft_tokenizer else None
        self.subject = Subject(
            vocabulary=Vocabulary(tokens, engine.vocab_size, draft),
            precision=Precision.of(engine),
            tp_size=engine.tp_size,
            adapters=tuple(sorted(job.adapters)),
            has_merged=bool(job.merged),
            tolerance=job.settings.tolerance,
        )
        self._reference = Reference(
            job.model_dir, job.adapters, job.merged, job.workdir / "offload"
        )
        self._checkpoint_results: dict[tuple[object, ...], GroupResult] = {}

    def record(self, runtime: Runtime, groups: Sequence[Group]) -> Recording:
        # A merged adapter is only in the engine, so no runtime may run the original in its place.
        bundle = replace(
            self._job.bundle, model_dir=None if self._job.merged else self._job.model_dir
        )
        return self._record(runtime, bundle, groups, self._job.workdir / runtime.name)

    def judge(
        self,
        pending: Mapping[str, Sequence[Group]],
        recordings: Mapping[str, Recording],
        results: Results,
    ) -> None:
        """Add the pending groups to `results`."""
        work = [
            (runtime, group) for runtime in self._job.runtimes for group in pending[runtime.name]
        ]
        try:
            for runtime, group in work:
                logger.info("Judging %s: %s", runtime.name, group.name)
                known, recording = results[runtime.name], recordings[runtime.name]
                result = examine(
                    group,
                    recording,
                    self._reference,
                    self.subject,
                    takes_text=runtime.takes_text,
                    diagnose=not _already_explained(group, known),
                )
                asked = sum(len(each.requests) for each in pending[runtime.name])
                if recording.failure and len(recording.answers) >= asked:
                    result = with_failed_exit(result, recording)
                known[group.name] = self._with_reference_answers(result, group)
            for runtime, group in work:
                if not runtime.advisory:
                    results[runtime.name][group.name] = self._with_stage(runtime, group, results)
        except ReferenceFailure as error:
            found = finding("reference_failed", "The reference could not run.", redact(str(error)))
            for runtime, group in work:
                results[runtime.name].setdefault(group.name, not_judged(group, found))
        finally:
            self._reference.release()

    def _record(
        self, runtime: Runtime, bundle: Bundle, groups: Sequence[Group], workdir: Path
    ) -> Recording:
        batches = [batch for group in groups for batch in group.batches]
        if not batches:
            return Recording(runtime=runtime.name)
        logger.info("Running %d requests in %s", sum(map(len, batches)), workdir.name)
        workdir.mkdir(parents=True, exist_ok=True)
        try:
            recording = runtime.run(bundle, batches, workdir, self._job.settings.timeout_seconds)
        except (EnginesmithError, OSError) as error:
            recording = Recording(runtime=runtime.name, failure=redact(str(error)))
        document = {"format_version": 1, **recording.model_dump(mode="json")}
        write_json(workdir / "recording.json", document)
        return recording

    def _with_reference_answers(self, result: GroupResult, group: Group) -> GroupResult:
        if result.finding is None:
            return result
        requests = {request.id: request for request in group.requests}
        samples = [sample for check in result.checks for sample in check.samples]
        wanted = [each.id for each in samples if each.first_bad is not None][:_REFERENCE_ANSWERS]

        def answered(sample: Sample) -> Sample:
            if sample.id not in wanted:
                return sample
            ids = self._reference.answer(requests[sample.id], _REFERENCE_ANSWER_TOKENS)
            text = "".join(pieces(self.subject.vocabulary.tokens, ids))
            return sample.model_copy(update={"reference_answer": text})

        checks = tuple(
            check.model_copy(update={"samples": tuple(map(answered, check.samples))})
            for check in result.checks
        )
        return result.model_copy(update={"checks": checks})

    def _with_stage(self, runtime: Runtime, group: Group, results: Results) -> GroupResult:
        """Say whether the fault came in with the conversion or after it."""
        result = results[runtime.name][group.name]
        if result.verdict != "wrong" or result.finding is None:
            return result
        if result.finding.cause in _AROUND_THE_ENGINE:
            return result
        right = [
            other.name
            for other in self._job.runtimes
            if not other.advisory
            and (same := results[other.name].get(group.name))
            and same.verdict == "passed"
        ]
        eager = None if group.name == suite.SPECULATIVE else self._run_checkpoint(group)
        if eager and eager.verdict == "wrong":
            stage, evidence = "conversion", "Run eagerly, the converted files are already wrong."
        elif eager and eager.verdict == "passed":
            stage = "runtime"
            evidence = "Run eagerly, the converted files are right: the fault came in after them."
        elif right:
            stage, evidence = "runtime", f"The same files are right in {' and '.join(right)}."
        else:
            return result
        found = result.finding.model_copy(update={"stage": stage, "stage_evidence": evidence})
        return result.model_copy(update={"finding": found})

    def _run_checkpoint(self, group: Group) -> GroupResult | None:
        from enginesmith.toolchains.embedded.runtime import EmbeddedRuntime

        job = self._job
        if job.checkpoint is None or job.bundle.engine.quantization:
            return None
        if group.batches in self._checkpoint_results:
            return self._checkpoint_results[group.batches]
        self._reference.release()
        try:
            checkpoint = job.checkpoint()
        except (EnginesmithError, OSError) as error:
            logger.warning("The checkpoint is not at hand, so it was not tried: %s", error)
            return None
        with tempfile.TemporaryDirectory(dir=job.workdir) as root:
            bundle = Bundle(Path(root))
            bundle.engine_dir.symlink_to(checkpoint.absolute())
            for name in ("tokenizer", "adapters"):
                (bundle.root / name).symlink_to((job.bundle.root / name).absolute())
            eager = EmbeddedRuntime("python", compiled=False)
            recording = self._record(eager, bundle, [group], job.workdir / "checkpoint")
        result = examine(group, recording, self._reference, self.subject)
        self._checkpoint_results[group.batches] = result
        return result


def _already_explained(group: Group, known: Mapping[str, GroupResult]) -> bool:
    """A fault in the base model shows in every group, and an adapter's in the mixed batch too."""
    sources = {suite.BASE, *map(suite.adapter_check, group.adapters)} - {group.name}
    return any(known[name].verdict == "wrong" for name in sources if name in known)
