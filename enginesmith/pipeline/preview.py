"""What a build would run, and why: the document that `plan` prints."""

from typing import Any

from enginesmith.errors import GateError, InputError
from enginesmith.gpus import find_gpu
from enginesmith.pipeline.context import Context
from enginesmith.pipeline.plan import Plan
from enginesmith.pipeline.preflight import check_tokenizer
from enginesmith.pipeline.progress import read_progress, reasons_to_run
from enginesmith.pipeline.runner import Runner
from enginesmith.pipeline.stages.judge import JUDGED_BEFORE, passed
from enginesmith.redaction import redact
from enginesmith.serving.settings import ServingSettings
from enginesmith.toolchains.estimates import estimate, gpu_memory

_PROMPTS_SHOWN = 3
_PROMPT_WIDTH = 60


def preview(context: Context) -> dict[str, Any]:
    """Return what a build would do, without doing or storing any of it."""
    plan, runner, obstacle = context.plan, Runner(context), None
    try:
        runner.progress = read_progress(context)
    except GateError as error:
        obstacle = str(error)
    progress, summary = runner.progress, runner.summary
    stages: dict[str, str] = dict(summary.states)
    if progress:
        stages |= {stage.name: "run" for stage in progress.pending}
        stages["publish"] = "cached" if progress.release else "run"
        if (validation := progress.records.get("validation")) and not passed(validation):
            obstacle = f"{validation.meta['reason']}\n{JUDGED_BEFORE}"
            stages |= {"validate": "failed", "publish": "skipped"}
    if stages["validate"] == "run":
        check_tokenizer(plan, context.store)
    reasons = reasons_to_run(context)
    estimates = estimate(plan.model.request, plan.model.engine)
    return {
        "name": plan.name,
        "variant": plan.recipe.variant_name,
        "target": plan.target.model_dump(),
        "release": progress and progress.release and progress.release.id,
        "keys": summary.keys,
        "stages": stages,
        "reasons": {name: reasons[name] for name, state in stages.items() if state == "run"},
        "warnings": [*([f"A build would fail. {obstacle}"] if obstacle else []), *plan.warnings],
        "build_command": list(plan.model.engine.command),
        "serve_config": None if plan.target.has_engine else plan.serving,
        "limits": plan.model.engine.limits.model_dump(),
        "estimates": {
            stage: needs.model_dump() for stage, needs in estimates.items() if stage in stages
        },
        "gpu_memory": _gpu_memory(plan),
        "prompts": _prompts(plan),
    }


def _gpu_memory(plan: Plan) -> dict[str, int] | None:
    """How a GPU's memory is shared out. None for a CPU, or a GPU whose size is not known."""
    try:
        gpu = find_gpu(plan.target.gpu)
    except InputError:
        return None
    serving = plan.recipe.serving if plan.serving else ServingSettings()
    return gpu_memory(
        [(part.request, part.engine) for part in plan.parts],
        gpu,
        serving.cache_fraction(with_draft=plan.draft is not None),
        serving.kv_cache_max_tokens,
    ).model_dump()


def _prompts(plan: Plan) -> dict[str, Any]:
    """How many prompts were read, and how the first few begin, to show a file that was misread."""
    prompts = plan.recipe.gate.prompts
    return {
        "count": len(prompts),
        "first": [
            redact(prompt)[:_PROMPT_WIDTH] if isinstance(prompt, str) else list(prompt[:12])
            for prompt in prompts[:_PROMPTS_SHOWN]
        ],
        "calibration": len(plan.model.calibration),
    }
