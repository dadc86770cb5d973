"""Compares every runtime's recording with the reference, which is loaded once for them all."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from enginesmith.engine.runtime import Bundle, Recording, Request, Runtime
from enginesmith.errors import EnginesmithError
from enginesmith.gate import suite
from enginesmith.gate.diagnosis.causes import finding
from enginesmith.gate.job import GateJob
from enginesmith.gate.judge.checks import align_together, judge_group, not_judged, with_failed_exit
from enginesmith.gate.judge.protocol import Vocabulary
from enginesmith.gate.judge.quantization import QuantizedEngine
from enginesmith.gate.judge.samples import token_texts
from enginesmith.gate.judge.scored import EngineUnderTest
from enginesmith.gate.judge.text import with_recovered_ids
from enginesmith.gate.recording import record_answers
from enginesmith.gate.reference.model import ReferenceFailure
from enginesmith.gate.report import GroupResult, Sample
from enginesmith.gate.suite import Group
from enginesmith.model.tokens import load_tokens
from enginesmith.redaction import redact

logger = logging.getLogger(__name__)

Results = dict[str, dict[str, GroupResult]]
"""By runtime, then by group."""

# These happen before or after the engine computes, so the checkpoint cannot be to blame.
_AROUND_THE_ENGINE = {
    *("bos_missing", "bos_doubled", "other_tokenizer", "prompt_truncated", "prompt_echoed"),
    *("early_stop", "wrong_eos", "other_chat_template", "other_original"),
}
_REFERENCE_ANSWERS = 8
_REFERENCE_ANSWER_TOKENS = 32


class Comparator:
    """Judges one job's recordings. The reference and an engine are never in memory together."""

    def __init__(self, job: GateJob) -> None:
        self._job = job
        engine = job.bundle.engine
        draft = load_tokens(job.draft_tokenizer) if job.draft_tokenizer else None
        self._quantized = QuantizedEngine(job)
        self.engine = EngineUnderTest(
            vocabulary=Vocabulary(job.tokens, engine.vocab_size, draft),
            precision=self._quantized.precision,
            tp_size=engine.tp_size,
            adapters=tuple(sorted(job.adapters)),
            has_merged=bool(job.merged),
            tolerance=job.settings.tolerance,
            uses_log_probs=job.settings.log_probs,
        )
        self._reference = self._quantized.reference()
        self._reference_answers: dict[tuple[Request, ...], dict[str, list[int]]] = {}
        self._checkpoint_results: dict[tuple[object, ...], GroupResult] = {}

    def judge(
        self,
        pending: Mapping[str, Sequence[Group]],
        recordings: Mapping[str, Recording],
        results: Results,
    ) -> None:
        """Judge each runtime's pending groups, and add them to `results`."""
        work = [
            (runtime, group) for runtime in self._job.runtimes for group in pending[runtime.name]
        ]
        work.sort(key=lambda each: each[1].name == suite.QUANTIZATION)  # it unloads the reference
        unaligned = set(map(suite.adapter_check, self._job.adapters))
        try:
            for runtime, group in work:
                logger.info("Judging %s: %s", runtime.name, group.name)
                known, recording = results[runtime.name], recordings[runtime.name]
                if group.name == suite.QUANTIZATION:
                    result = self._quantized.judge(group, self._reference)
                    known[group.name] = self._with_other_original(result, group)
                    continue
                recording = self._with_ids(recording, group)
                diagnose = not _already_explained(group, known)
                if diagnose and group.name in unaligned:
                    unaligned.remove(group.name)
                    alike = [
                        (same, self._with_ids(recordings[other.name], same))
                        for other, same in work
                        if same.name == group.name and group.name not in results[other.name]
                    ]
                    align_together(alike, self._reference, self.engine)
                result = judge_group(
                    group,
                    recording,
                    self._reference,
                    self.engine,
                    takes_text=runtime.takes_text,
                    diagnose=diagnose,
                )
                result = self._with_other_original(result, group)
                asked = sum(len(each.requests) for each in pending[runtime.name])
                if recording.failure and len(recording.answers) >= asked:
                    result = with_failed_exit(result, recording)
                known[group.name] = self._with_reference_answers(result, group)
            for runtime, group in work:
                if not runtime.advisory and group.batches:
                    results[runtime.name][group.name] = self._with_stage(runtime, group, results)
        except ReferenceFailure as error:
            found = finding("reference_failed", "The reference could not run.", redact(str(error)))
            for runtime, group in work:
                results[runtime.name].setdefault(group.name, not_judged(group, found))
        finally:
            self._reference.release()

    def _with_ids(self, recording: Recording, group: Group) -> Recording:
        return with_recovered_ids(recording, group.requests, self._reference, self._job.tokens)

    def _with_other_original(self, result: GroupResult, group: Group) -> GroupResult:
        """Blame the original where it is known not to be what the engine was built from."""
        found = result.finding
        if result.verdict != "wrong" or found is None or found.cause in _AROUND_THE_ENGINE:
            return result
        names = {f"adapters/{name}": f"The adapter '{name}'" for name in group.adapters}
        for key, words in (names or {"model": "The model"}).items():
            if evidence := self._job.mismatch(key):
                summary = f"{words} is not the one that this release was built from."
                found = finding("other_original", summary, evidence)
                return result.model_copy(update={"finding": found})
        return result

    def _with_reference_answers(self, result: GroupResult, group: Group) -> GroupResult:
        """Set the reference's own answer beside one batch of the wrong ones."""
        samples = (sample for check in result.checks for sample in check.samples)
        marked = {sample.id for sample in samples if sample.first_bad is not None}
        wrong = [request for request in group.requests if request.id in marked]
        if result.finding is None or not wrong:
            return result
        first = min(wrong, key=lambda request: len(request.prompt_ids))
        longest = len(first.prompt_ids) + 2 * _REFERENCE_ANSWER_TOKENS
        alike = [r for r in wrong if r.adapter == first.adapter and len(r.prompt_ids) <= longest]
        batch = tuple(alike[:_REFERENCE_ANSWERS])
        if batch not in self._reference_answers:
            self._reference_answers[batch] = self._reference.answers(
                batch, _REFERENCE_ANSWER_TOKENS
            )

        def answered(sample: Sample) -> Sample:
            if (ids := self._reference_answers[batch].get(sample.id)) is None:
                return sample
            text = "".join(token_texts(self.engine.vocabulary.tokens, ids))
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
        found = result.finding
        if stage == "conversion" and found.cause == "unexplained" and eager and eager.finding:
            found = eager.finding  # its log-probabilities may tell what tokens alone did not
        found = found.model_copy(update={"stage": stage, "stage_evidence": evidence})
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
            eager = EmbeddedRuntime("checkpoint", compiled=False)
            recording = record_answers(replace(job, bundle=bundle), eager, [group])
        result = judge_group(group, recording, self._reference, self.engine)
        self._checkpoint_results[group.batches] = result
        return result


def _already_explained(group: Group, known: Mapping[str, GroupResult]) -> bool:
    """Tell whether a group that this one builds on is wrong, and so has the diagnosis."""
    sources = {suite.BASE, *map(suite.adapter_check, group.adapters)} - {group.name}
    return any(known[name].verdict == "wrong" for name in sources if name in known)
