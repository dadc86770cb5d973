"""Asks a runtime the suite's requests and keeps what it answered. It does not import torch."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from enginesmith.engine.runtime import Recording, Runtime
from enginesmith.errors import EnginesmithError
from enginesmith.files import write_json
from enginesmith.gate.job import GateJob
from enginesmith.gate.suite import Group
from enginesmith.redaction import redact

logger = logging.getLogger(__name__)


def record_answers(job: GateJob, runtime: Runtime, groups: Sequence[Group]) -> Recording:
    """Send the groups' requests to a runtime. Its logs go under `job.workdir / runtime.name`."""
    batches = [batch for group in groups for batch in group.batches]
    if not batches:
        return Recording(runtime=runtime.name)
    logger.info("Running %d requests in %s", sum(map(len, batches)), runtime.name)
    workdir, started = job.workdir / runtime.name, time.monotonic()
    workdir.mkdir(parents=True, exist_ok=True)
    # A merged adapter is only in the engine, so no runtime may run the original in its place.
    bundle = replace(job.bundle, model_dir=None if job.merged else job.model_dir)
    try:
        recording = runtime.run(bundle, batches, workdir, job.settings.timeout_seconds)
    except (EnginesmithError, OSError) as error:
        recording = Recording(runtime=runtime.name, failure=redact(str(error)))
    recording = recording.model_copy(update={"wall_seconds": round(time.monotonic() - started, 1)})
    document = {"format_version": 1, **recording.model_dump(mode="json")}
    write_json(workdir / "recording.json", document)
    return recording
