"""Runs trtllm-build and checks what it leaves."""

import logging
import re
import shlex
import shutil

from enginesmith.engine.info import read_engine
from enginesmith.errors import InputError, StageError
from enginesmith.processes import Outcome, run_process
from enginesmith.toolchains.estimates import estimate
from enginesmith.toolchains.interface import BuildJob
from enginesmith.toolchains.trtllm.command import differences, fit_to_builder
from enginesmith.toolchains.trtllm.environment import Installation, activated
from enginesmith.toolchains.trtllm.explanations import explain, last_lines

log = logging.getLogger(__name__)

# Relative to the scratch folder, because the engine's config.json records them.
_CACHE_IN, _CACHE_OUT = "earlier.cache", "model.cache"
_CACHE_REJECTED = re.compile(r"timing cache.*(mismatch|incompatible)|ITimingCache", re.IGNORECASE)


def build_engine(job: BuildJob, installed: Installation) -> None:
    folders = {"CHECKPOINT_DIR": job.checkpoint_dir, "ENGINE_DIR": job.out}
    arguments = [
        str(folders[word].absolute()) if word in folders else word
        for word in fit_to_builder(job.plan, installed)
    ]
    arguments += ["--output_timing_cache", _CACHE_OUT]
    job.scratch.mkdir(parents=True, exist_ok=True)
    outcome = None
    if job.timing_cache.exists() and not job.fresh:
        shutil.copyfile(job.timing_cache, job.scratch / _CACHE_IN)
        outcome = _run(job, installed, [*arguments, "--input_timing_cache", _CACHE_IN])
        # One GPU name covers several boards, and TensorRT tells them apart.
        if outcome.failure and _CACHE_REJECTED.search(outcome.log_tail):
            log.warning("TensorRT rejected the stored timing cache; building without it")
            outcome = None
    outcome = outcome or _run(job, installed, arguments)
    if outcome.failure:
        raise StageError(f"{explain('trtllm-build', outcome)}\n{last_lines(outcome.log_tail, 15)}")
    _check_engine(job)
    if (job.scratch / _CACHE_OUT).exists():
        job.timing_cache.parent.mkdir(parents=True, exist_ok=True)
        job.timing_cache.unlink(missing_ok=True)
        shutil.move(job.scratch / _CACHE_OUT, job.timing_cache)


def _run(job: BuildJob, installed: Installation, arguments: list[str]) -> Outcome:
    log.info("trtllm-build %s", shlex.join(arguments))
    # As a module, because a `trtllm-build` on PATH may belong to another environment.
    return run_process(
        [installed.python, "-m", "tensorrt_llm.commands.build", *arguments],
        job.scratch / "trtllm-build.log",
        timeout_seconds=estimate(job.request, job.plan)["build"].timeout_seconds,
        env=activated(installed.python) | {"BUILDER_FORCE_NUM_PROFILES": None},  # not in the key
        cwd=job.scratch,
        on_line=lambda line: log.info("%s", line),
    )


def _check_engine(job: BuildJob) -> None:
    """The builder writes config.json first, so only the ranks' files prove that it finished."""
    ranks = range(job.request.tp_size * job.request.pp_size)
    names = ["config.json", *(f"rank{rank}.engine" for rank in ranks)]
    if job.plan.flags["fast_build"]:
        names += [f"rank{rank}_managed_weights.safetensors" for rank in ranks]
    for path in (job.out / name for name in names):
        if not path.is_file() or not path.stat().st_size:
            raise StageError(
                f"trtllm-build reported success, but {path.name} is missing or empty. Check the "
                "worker's free disk and memory, and build again."
            )
    try:
        engine = read_engine(job.out)
    except InputError as error:
        raise StageError(f"trtllm-build left an unreadable config: {error}") from None
    if changed := differences(job.plan.flags, engine.config["build_config"]):
        log.warning("The builder changed %s; the release records these", ", ".join(changed))
