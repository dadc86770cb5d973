"""What is left to do, from the store's records alone."""

from enginesmith.errors import GateError, IntegrityError
from enginesmith.pipeline.candidate import Candidate
from enginesmith.pipeline.job import Job
from enginesmith.registry import Manifest
from enginesmith.store import Record


def standing_release(job: Job) -> Manifest | None:
    """The release already made from these inputs, unless it has since been revoked or failed."""
    name, key = job.plan.name, job.plan.keys["release"]
    release = job.registry.catalog(name).with_key(key)
    if release and release.revoked:
        if job.options.rebuild:
            return None
        raise GateError(
            f"{name}@{release.id[:12]} was built from these same inputs and then revoked: "
            f"{release.revoked.reason}. Change the recipe, or build it anew with --rebuild."
        )
    manifest = job.registry.find(name, key) if release else None
    if manifest is None:
        return None
    validation = job.store.lookup("validation", manifest.keys["validation"])
    return None if validation and not passed(validation) else manifest


def passed(validation: Record) -> bool:
    return bool(validation.meta["verdict"] == "passed")


def pending_stages(job: Job) -> set[str]:
    """Those that have work to do before publishing can be tried."""
    if not job.redo and not job.options.forced_stages and standing_release(job):
        return set()
    plan, has = job.plan, job.store.lookup
    pending = job.redo & set(job.stages)
    for part in plan.parts:
        if "build" in job.redo or not has("engine", part.engine_key):
            pending |= {"build"} if has("checkpoint", part.checkpoint_key) else {"convert", "build"}
        if not has("tokenizer", part.tokenizer_key):
            pending.add("download")
    if not all(has("adapter", plan.adapter_key(name)) for name in plan.adapters):
        pending.add("lora")
    pending |= {"validate", "benchmark"} if pending & {"build", "lora"} else _pending_checks(job)
    if not has("licenses", plan.licenses_key) or _sources_are_unshared(job, pending):
        pending.add("download")
    return pending & set(job.stages)


def _pending_checks(job: Job) -> set[str]:
    has = job.store.lookup
    try:
        candidate = Candidate.of(job)
    except IntegrityError:
        return {"validate", "benchmark"}
    validation = has("validation", candidate.validation_key)
    if validation and not passed(validation):
        return set()
    served = job.plan.serving is None or has("serving", candidate.serving_key)
    pending = set() if validation and served else {"validate"}
    return pending if has("benchmark", candidate.benchmark_key) else pending | {"benchmark"}


def _sources_are_unshared(job: Job, pending: set[str]) -> bool:
    needed = job.options.use_pools and "validate" in pending
    return needed and not all(job.store.lookup("source", s.key) for s in job.plan.worker_sources)
