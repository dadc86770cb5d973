"""The gate from end to end: reuse verdicts, record each runtime, then judge with the reference."""

import logging
import time
from collections.abc import Mapping, Sequence

from pydantic import ValidationError

from enginesmith.engine.runtime import Recording, Runtime
from enginesmith.files import read_json
from enginesmith.gate import suite
from enginesmith.gate.job import GateJob, VerdictCache
from enginesmith.gate.judge import describe_rule
from enginesmith.gate.report import Finding, GroupResult, Report, RuntimeReport, worst
from enginesmith.gate.scores import Precision
from enginesmith.gate.settings import identity
from enginesmith.gate.suite import Group, Suite
from enginesmith.hashing import key_of
from enginesmith.model.tokens import Tokens

logger = logging.getLogger(__name__)

_LOG_LINES = 60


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
    groups = plan_groups(job, runtime, job.tokens)
    keyed = {_verdict_key(job, runtime, group): group for group in groups}
    return {key: g for key, g in keyed.items() if verdicts is None or not _recall(verdicts, key)}


def record_answers(job: GateJob, runtime: Runtime, groups: Sequence[Group]) -> Recording:
    """Send the groups' requests to a runtime. Its logs go under `job.workdir / runtime.name`."""
    from enginesmith.gate.trial import Trial

    started = time.monotonic()
    recording = Trial(job, job.tokens).record(runtime, groups)
    return recording.model_copy(update={"wall_seconds": round(time.monotonic() - started, 1)})


def judge_recordings(
    job: GateJob, recordings: Mapping[str, Recording], verdicts: VerdictCache | None = None
) -> Report:
    """Judge what the runtimes recorded against the reference, reusing the verdicts there are."""
    plans = {runtime.name: plan_groups(job, runtime, job.tokens) for runtime in job.runtimes}
    keys = {
        (runtime.name, group.name): _verdict_key(job, runtime, group)
        for runtime in job.runtimes
        for group in plans[runtime.name]
    }
    results: dict[str, dict[str, GroupResult]] = {name: {} for name in plans}
    for (name, group_name), key in keys.items():
        if verdicts is not None and (known := _recall(verdicts, key)):
            results[name][group_name] = known
    pending = {
        name: [group for group in groups if group.name not in results[name]]
        for name, groups in plans.items()
    }

    timings = {name: recording.wall_seconds for name, recording in recordings.items()}
    if any(pending.values()):
        from enginesmith.gate.trial import Trial

        unasked = {name: Recording(runtime=name) for name in plans}
        started = time.monotonic()
        Trial(job, job.tokens).judge(pending, {**unasked, **recordings}, results)
        timings["reference"] = round(time.monotonic() - started, 1)

    for (name, group_name), key in keys.items():
        result = results[name][group_name]
        if verdicts is not None and not result.cached and _is_settled(result):
            verdicts.put(key, result.model_dump(mode="json"))
    reports = {
        runtime.name: _runtime_report(
            job,
            runtime,
            [results[runtime.name][group.name] for group in plans[runtime.name]],
            recordings.get(runtime.name),
        )
        for runtime in job.runtimes
    }
    return _report(job, reports, timings)


def plan_groups(job: GateJob, runtime: Runtime, tokens: Tokens) -> list[Group]:
    engine = job.bundle.engine
    limits = runtime.limits(engine)
    context = read_json(job.model_dir / "config.json").get("max_position_embeddings")
    if isinstance(context, int) and 1 < context < limits.max_seq_len:
        # Past its context the original is no reference: it may not even run.
        limits = limits.model_copy(update={"max_seq_len": context})
    speculates = runtime.speculates and job.bundle.draft_dir is not None
    planned = Suite(job.settings, tokens, engine.vocab_size, limits, runtime.name)
    return planned.groups(sorted(job.adapters), speculates)


def _verdict_key(job: GateJob, runtime: Runtime, group: Group) -> str:
    unused = {f"adapters/{name}" for name in job.adapters if name not in group.adapters}
    unused |= set() if runtime.takes_text else {"serving"}
    unused |= set() if group.name == suite.SPECULATIVE else {"draft"}
    engine = job.bundle.engine
    return key_of(
        {
            "files": {name: digest for name, digest in job.digests.items() if name not in unused},
            "runtime": [engine.toolchain, engine.version, runtime.name],
            "group": [group.name, *group.adapters],
            "suite": identity(job.settings) | {"runtimes": None},
        }
    )


def _recall(verdicts: VerdictCache, key: str) -> GroupResult | None:
    stored = verdicts.get(key)
    try:
        return GroupResult.model_validate(stored | {"cached": True}) if stored else None
    except ValidationError:
        logger.warning("A stored verdict is unreadable, so its checks run again")
        return None


def _is_settled(result: GroupResult) -> bool:
    return result.verdict != "could_not_run"


def _runtime_report(
    job: GateJob, runtime: Runtime, groups: Sequence[GroupResult], recording: Recording | None
) -> RuntimeReport:
    verdict = worst(group.verdict for group in groups)
    wrong_first = sorted(groups, key=lambda group: group.verdict != "wrong")
    findings: dict[str, Finding] = {}
    for group in wrong_first:
        if group.finding:
            findings.setdefault(group.finding.summary, group.finding)
    log = recording.log if recording and verdict != "passed" else ""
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
        details=recording.details if recording else {},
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
    engine = job.bundle.engine
    parts = [f"{engine.toolchain} {engine.version}", engine.dtype, engine.quantization]
    return Report(
        title=job.title,
        verdict=verdict,
        passed=verdict == "passed",
        runtimes=dict(runtimes),
        engine=", ".join([*filter(None, parts), f"TP {engine.tp_size}", f"PP {engine.pp_size}"]),
        rule=describe_rule(Precision.of(engine), job.settings.tolerance),
        settings=identity(job.settings) | {"prompts": len(job.settings.prompts)},
        notes=tuple(notes),
        timings=timings,
    )
