"""The last stage: a candidate that passed becomes a release, and the channel moves to it."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from enginesmith.errors import GateError, InputError, IntegrityError
from enginesmith.pipeline.candidate import Candidate
from enginesmith.pipeline.chain import inputs_of, keys_of, release_key, stages_of
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.progress import standing_release
from enginesmith.pipeline.shipping import channel_release, check_nothing_is_dropped
from enginesmith.pipeline.stage import Records, stage_key
from enginesmith.pipeline.stages.convert import checkpoint_key
from enginesmith.pipeline.stages.judge import passed, read_report, stage_timings, write_timed_report
from enginesmith.pipeline.upgrades import same_but_for_upgrade
from enginesmith.registry import Details, Manifest, Outcome
from enginesmith.registry.manifest import TRITON_TEMPLATE_FOLDER
from enginesmith.registry.signing.signer import Signer, configured_key
from enginesmith.sources.locations import STORE_PREFIX
from enginesmith.store import StageOutput

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 4 * 3600
"""Files that were made for another name are copied inside the store, and signing reads all."""


class TooSlowError(GateError):
    """The candidate is right, but slower than its recipe allows."""


class Publication(NamedTuple):
    """A run's release, whether the run made it, and what happened to the channel."""

    release: Manifest
    is_new: bool
    channel: Outcome


def publish(context: Context, records: Records) -> Publication:
    """Publish the files in `records`, unless they already are, sign them, and move the channel."""
    plan, is_new = context.plan, False
    _check_same_files(context, records)
    signer = Signer(context.registry, key) if (key := configured_key()) else None
    if release := _reusable_release(context, records):
        measured = records.get("benchmark")
        _check_speed(context, measured.meta["result"] if measured else release.benchmark)
    else:
        with context.store.lease("release", release_key(plan)):
            if not (release := _reusable_release(context, records)):
                release, is_new = _new_release(context, records, signer), True
    if signer and not is_new:
        _sign_earlier_release(context, release, signer)
    return Publication(release, is_new, _move_channel(context, release))


def _check_same_files(context: Context, records: Records) -> None:
    """Another run's rebuild may have replaced the engine between this run's build and its gate."""
    for stage in stages_of(context.plan):
        for role, output in stage.outputs(records).items():
            if role in records and records[role].key != output.key:
                raise IntegrityError(
                    f"The {role} is of other files than this run built: another run replaced them."
                )


def _move_channel(context: Context, release: Manifest) -> Outcome:
    plan, options, started_at = context.plan, context.options, context.started_at
    try:
        current = channel_release(plan.recipe, context.registry, options.channel)
        check_nothing_is_dropped(plan, current, options.channel)
    except IntegrityError:  # planning has warned of it
        current = None
    except InputError:
        if options.scheduled:
            return "superseded"
        raise
    if current and current.id == context.previous_release and plan.shipped_sources != plan.carried:
        started_at = context.store.now()  # a nightly that changed nothing does not overrule `ship`
    return context.registry.advance(
        plan.name,
        options.channel,
        release,
        started_at=started_at,
        scheduled=options.scheduled,
        order=plan.recipe.variant.order if plan.recipe.variant else (),
        group=options.group,
    )


def _reusable_release(context: Context, records: Records) -> Manifest | None:
    release = standing_release(context)
    if release and context.options.checks_again:  # a rebuilt engine may be other files
        return release if release.keys["validation"] == records["validation"].key else None
    return release


def _sign_earlier_release(context: Context, release: Manifest, signer: Signer) -> None:
    """Anyone who can write to the store may have put it there, so only a person's run signs it."""
    label = f"{release.name}@{release.id[:12]}"
    if not context.options.scheduled:
        if signer.sign(release):
            log.info("Signed %s, which an earlier run published.", label)
    elif not signer.has_signed(release):
        log.warning(
            "%s is not signed by this key, and a scheduled run signs only what it publishes. If "
            "the release is genuine, run `enginesmith sign %s`.",
            label,
            label,
        )


def _new_release(context: Context, records: Records, signer: Signer | None) -> Manifest:
    plan, store = context.plan, context.store
    if "validation" not in records or not passed(validation := records["validation"]):
        raise GateError(f"{plan.name}'s release was withdrawn during this run. Build it again.")
    parts = Candidate(plan, records).parts
    _refuse_revoked_files(context, parts)
    benchmark = records["benchmark"].meta["result"] if plan.recipe.benchmark else None
    _check_speed(context, benchmark)
    timings = stage_timings(records)

    def render(out: Path) -> StageOutput:
        # The verdict may have been reached under another name.
        report = read_report(store, validation).model_copy(update={"title": plan.name})
        write_timed_report(report, records, out)
        return StageOutput()

    key = stage_key({"validation": validation.content, "timings": timings, "name": plan.name})
    parts[""] = store.produce("report", key, render, name=plan.name)[0]
    if plan.licenses:
        parts["licenses"] = records["licenses"]
    if TRITON_TEMPLATE_FOLDER in records:
        parts[TRITON_TEMPLATE_FOLDER] = records[TRITON_TEMPLATE_FOLDER]
    if prompts := plan.model.calibration:  # `ship` needs them, and a release's readers do not
        store.put(
            "calibration", checkpoint_key(plan.model), None, StageOutput(meta={"prompts": prompts})
        )
    engine = parts[plan.model.folder].meta
    details = Details(
        target=plan.target,
        variant=plan.recipe.variant_name,
        keys=keys_of(plan) | {"validation": validation.key},
        inputs=inputs_of(plan),
        recipe=plan.recipe.model_dump(
            mode="json", exclude={"quantization": {"calibration"}, "variant": True}
        ),
        sources={name: source.provenance for name, source in plan.sources.items()},
        limits=engine["engine"]["limits"],
        tokens=validation.meta["tokens"],
        adapters={name: {"key": parts[f"adapters/{name}"].key} for name in plan.adapters},
        shipped=plan.shipped,
        environment=engine.get("environment") or validation.meta["summary"]["environment"],
        validation=validation.meta["summary"],
        benchmark=benchmark,
        timings=timings,
        warnings=plan.warnings,
        records=_records_to_keep(context, records),
    )
    return context.registry.publish(
        plan.name,
        release_key(plan),
        parts,
        details,
        replace=True,
        sign=signer.sign if signer else None,
    )


def _refuse_revoked_files(context: Context, parts: Records) -> None:
    """Only a person who changed something, or asked for a rebuild, can bring them back."""
    plan, registry = context.plan, context.registry
    twin = registry.revoked_twin(plan.name, {name: part.files for name, part in parts.items()})
    if not (twin and twin.revoked):
        return
    if not context.options.scheduled:
        inputs = registry.manifest(plan.name, twin.id).inputs
        if context.options.rebuild or not same_but_for_upgrade(inputs, inputs_of(plan)):
            return
    how = "by hand once" if context.options.scheduled else "anew with --rebuild"
    raise GateError(
        f"The engine and adapters are those of {plan.name}@{twin.id[:12]}, which was revoked: "
        f"{twin.revoked.reason}. If they were not the reason, build it {how}."
    )


def _records_to_keep(context: Context, records: Records) -> dict[str, list[str]]:
    """Return what `gc` should keep, so that a small change to this recipe redoes little."""
    plan = context.plan
    uploads = (s.reference.location for s in plan.sources.values() if s.reference.scheme == "store")
    kept = {
        "source": [source.key for source in plan.worker_sources],
        "upload": [location.removeprefix(STORE_PREFIX) for location in uploads],
        "calibration": [checkpoint_key(plan.model)] if plan.model.calibration else [],
    }
    for stage in stages_of(plan):
        for output in stage.outputs(records).values():
            kept.setdefault(output.kind, []).append(output.key)
    return kept


def _check_speed(context: Context, measured: dict[str, Any] | None) -> None:
    plan = context.plan
    if not (measured and plan.recipe.benchmark):
        return
    from enginesmith.bench import BenchResult, check_speed

    current = context.registry.current_on_gpu(
        plan.name, context.options.channel, plan.target, plan.recipe.variant_name
    )
    baseline = current and current.benchmark
    try:
        check_speed(
            BenchResult.model_validate(measured),
            BenchResult.model_validate(baseline) if baseline else None,
            plan.recipe.benchmark,
        )
    except GateError as error:
        raise TooSlowError(str(error)) from None
