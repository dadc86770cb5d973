"""The gate from end to end: reuse verdicts, record each runtime, then judge with the reference."""

import logging
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from enginesmith.engine.runtime import Recording, Runtime
from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.gate import suite
from enginesmith.gate.job import GateJob, VerdictCache
from enginesmith.gate.judge.rules import describe_rule
from enginesmith.gate.recording import record_answers
from enginesmith.gate.reference.scores import Precision
from enginesmith.gate.report import Finding, GroupResult, Report, RuntimeReport, worst
from enginesmith.gate.settings import JUDGE_VERSION, identity
from enginesmith.gate.suite import Group, Suite
from enginesmith.hashing import key_of
from enginesmith.model.attention import context_length
from enginesmith.model.config import read_model

__all__ = ["GateJob", "judge_recordings", "pending_groups", "record_answers", "run_gate"]

logger = logging.getLogger(__name__)

_LOG_LINES = 60
_FEW_TOKENS = 8


def run_gate(job: GateJob, verdicts: VerdictCache | None = None) -> Report:
    """Record each runtime, then judge them all. A wrong or dead engine is reported, not raised."""
    recordings = {
        runtime.name: record_answers(job, runtime, list(pending.values()))
        for runtime in job.runtimes
        if (pending := pending_groups(job, runtime, verdicts))
    }
    return judge_recordings(job, recordings, verdicts)


def pending_groups(
    job: GateJob, runtime: Runtime, verdicts: VerdictCache | None
) -> dict[str, Group]:
    """Return the groups of requests that have no verdict yet for a runtime, by verdict key."""
    planned = _plan_groups(job, runtime)
    return {key: group for key, group in planned.items() if not _stored_verdict(verdicts, key)}


def judge_recordings(
    job: GateJob, recordings: Mapping[str, Recording], verdicts: VerdictCache | None = None
) -> Report:
    """Judge what the runtimes recorded against the reference, reusing the verdicts there are."""
    plans = {runtime.name: _plan_groups(job, runtime) for runtime in job.runtimes}
    results: dict[str, dict[str, GroupResult]] = {name: {} for name in plans}
    pending: dict[str, list[Group]] = {name: [] for name in plans}
    for name, planned in plans.items():
        for key, group in planned.items():
            if stored := _stored_verdict(verdicts, key):
                results[name][group.name] = stored
            else:
                pending[name].append(group)

    timings = {name: recording.wall_seconds for name, recording in recordings.items()}
    recordings = {name: recordings.get(name) or Recording(runtime=name) for name in plans}
    if any(pending.values()):
        from enginesmith.gate.judge.comparator import Comparator

        started = time.monotonic()
        Comparator(job).judge(pending, recordings, results)
        timings["reference"] = round(time.monotonic() - started, 1)

    reports = {}
    for runtime in job.runtimes:
        name = runtime.name
        judged = {key: results[name][group.name] for key, group in plans[name].items()}
        for key, result in judged.items():
            if verdicts is not None and not result.cached and result.verdict != "could_not_run":
                verdicts.put(key, result.model_dump(mode="json"))
        reports[name] = _runtime_report(job, runtime, list(judged.values()), recordings[name])
    return _report(job, reports, timings)


def _plan_groups(job: GateJob, runtime: Runtime) -> dict[str, Group]:
    """Return every group of requests for a runtime, by verdict key."""
    engine = job.bundle.engine
    limits = runtime.limits(engine)
    context, boundaries = model_lengths(job.model_dir)
    if 1 < context < limits.max_seq_len:
        # Past its context the original is no reference: it may not even run.
        limits = limits.model_copy(update={"max_seq_len": context})
    speculates = runtime.speculates and job.bundle.draft_dir is not None
    planned = Suite(
        job.settings,
        job.tokens,
        engine.vocab_size,
        limits,
        runtime.name,
        boundaries,
        always_stops=runtime.always_stops,
    )
    groups, version = planned.groups(sorted(job.adapters), speculates), runtime.installed_version()
    if Precision.of(engine).quantization and not runtime.advisory:
        groups.append(planned.quantization())
    return {_verdict_key(job, runtime, version, group): group for group in groups}


def model_lengths(model_dir: Path) -> tuple[int, dict[str, int]]:
    """Return a model's context length, or 0, and the lengths past which it attends otherwise."""
    try:
        model = read_model(model_dir)
    except InputError:  # a server may run a model that no engine can be built from
        config = read_json(model_dir / "config.json")
        context, windows = config.get("max_position_embeddings"), {config.get("sliding_window")}
        original = (config.get("rope_scaling") or {}).get("original_max_position_embeddings")
    else:
        context = context_length(model.max_positions, model.rope_scaling)
        windows, original = set(model.layer_windows), model.original_max_positions
    boundaries = {f"the window of {size:,}": size for size in sorted(filter(None, windows))}
    if original:
        boundaries[f"the original context of {original:,}"] = original
    return context or 0, boundaries


def _verdict_key(job: GateJob, runtime: Runtime, version: str, group: Group) -> str:
    """Hash all that can change a verdict: the files, the runtime, the requests and the rules."""
    unused = {f"adapters/{name}" for name in job.adapters if name not in group.adapters}
    unused |= set() if runtime.takes_text else {"serving"}
    unused |= set() if group.name == suite.SPECULATIVE else {"draft"}
    engine = job.bundle.engine
    quality = [group.texts, job.settings.max_kl_divergence] if group.texts else None
    return key_of(
        {
            "quality": quality,
            "files": {name: digest for name, digest in job.digests.items() if name not in unused},
            "runtime": [engine.toolchain, engine.version, runtime.name, version],
            "group": [group.name, group.adapters, group.skipped],
            "requests": [[request.model_dump() for request in batch] for batch in group.batches],
            "rules": [JUDGE_VERSION, job.settings.tolerance, job.settings.log_probs],
        }
    )


def _stored_verdict(verdicts: VerdictCache | None, key: str) -> GroupResult | None:
    stored = None if verdicts is None else verdicts.get(key)
    try:
        return GroupResult.model_validate(stored | {"cached": True}) if stored else None
    except ValidationError:
        logger.warning("A stored verdict is unreadable, so its checks run again")
        return None


def _runtime_report(
    job: GateJob, runtime: Runtime, groups: Sequence[GroupResult], recording: Recording
) -> RuntimeReport:
    verdict = worst(group.verdict for group in groups)
    wrong_first = sorted(groups, key=lambda group: group.verdict != "wrong")
    findings: dict[str, Finding] = {}
    for group in wrong_first:
        if group.finding:
            findings.setdefault(group.finding.summary, group.finding)
    log = recording.log if verdict != "passed" else ""
    return RuntimeReport(
        verdict=verdict,
        passed=verdict == "passed",
        diagnosis=" ".join(findings) or None,
        findings=tuple(findings.values()),
        advisory=runtime.advisory,
        executes_engine=runtime.executes_engine,
        reproduce=job.reproduce,
        groups=tuple(groups),
        log="\n".join(log.splitlines()[-_LOG_LINES:]),
        details=recording.details,
    )


def _report(
    job: GateJob, runtimes: Mapping[str, RuntimeReport], timings: dict[str, float]
) -> Report:
    if all(each.advisory for each in runtimes.values()):
        verdict = worst(each.verdict for each in runtimes.values())
    else:
        verdict = worst(each.blocking_verdict for each in runtimes.values())
    notes = []
    if not any(each.executes_engine and not each.advisory for each in runtimes.values()):
        notes.append("None of these runtimes executes the built engine. A release needs one: cpp.")
        verdict = worst([verdict, "could_not_run"]) if job.for_release else verdict
    few = {name: n for name, each in runtimes.items() if 0 < (n := each.tokens) < _FEW_TOKENS}
    if few and verdict == "passed":
        counts = ", ".join(f"{count} in {name}" for name, count in few.items())
        notes.append(
            f"Very few tokens were judged ({counts}), so this pass proves little. Prompts get no "
            "chat template, and a chat model may end at once. Add prompts, or the standard suite."
        )
    elif tokens_only := [name for name, each in runtimes.items() if each.has_log_probs is False]:
        notes.append(
            f"Judged by tokens alone, without log-probabilities: {', '.join(tokens_only)}. "
            "The smallest faults can pass that way, and a faulty block cannot be located."
        )
    engine, precision = job.bundle.engine, Precision.of(job.bundle.engine)
    groups = (group for each in runtimes.values() for group in each.groups)
    if quantization := next((group.quantization for group in groups if group.quantization), None):
        notes.append(quantization.describe())
        precision = precision.unpacked() if quantization.loss else precision
    if job.settings.max_kl_divergence and not Precision.of(engine).quantization:
        notes.append("max_kl_divergence was not applied, since the weights are not quantized.")
    backend = None if job.bundle.has_engine else "pytorch backend"
    parts = [f"{engine.toolchain} {engine.version}", backend, engine.dtype, engine.quantization]
    return Report(
        title=job.title,
        verdict=verdict,
        passed=verdict == "passed",
        runtimes=dict(runtimes),
        engine=", ".join([*filter(None, parts), f"TP {engine.tp_size}", f"PP {engine.pp_size}"]),
        rule=describe_rule(precision, job.settings.tolerance),
        settings=identity(job.settings) | {"prompts": len(job.settings.prompts)},
        notes=tuple(notes),
        quantization=quantization,
        judged_at=datetime.now(UTC).isoformat(timespec="seconds"),
        sources=dict(job.sources),
        timings=timings,
    )
