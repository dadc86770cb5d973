"""Brings the library's logs and the gate's report into Prefect."""

import logging
import re

from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger

from enginesmith.errors import EnginesmithError
from enginesmith.pipeline.job import Job
from enginesmith.pipeline.reports import read_report
from enginesmith.redaction import redact

log = logging.getLogger(__name__)


class _ToRunLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            run_log = get_run_logger()
        except MissingContextError:
            return
        run_log.log(record.levelno, redact(self.format(record)))


_HANDLER = _ToRunLog()


def forward_logs() -> None:
    library = logging.getLogger("enginesmith")
    library.addHandler(_HANDLER)
    library.setLevel(logging.INFO)
    library.propagate = False  # Prefect's root handler would print each line again, unredacted


def post_artifacts(job: Job) -> None:
    from enginesmith.gate.render import markdown

    name = re.sub(r"[^a-z0-9]+", "-", job.plan.name)
    rows = [{"stage": stage, "state": state} for stage, state in job.summary.items()]
    release = job.release.id if job.release else "nothing published"
    create_table_artifact(rows, key=f"stages-{name}", description=release)
    if job.report:
        try:
            create_markdown_artifact(
                markdown(read_report(job.store, job.report)), key=f"report-{name}"
            )
        except EnginesmithError as error:
            log.warning("The report could not be read: %s", error)
