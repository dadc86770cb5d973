"""Brings a run's name, logs, summary and gate report into Prefect's UI."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.artifacts import create_markdown_artifact
from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger
from prefect.runtime import flow_run
from prefect.states import Failed

from enginesmith.errors import EnginesmithError
from enginesmith.fleet.connection import surviving_outages
from enginesmith.machine import Target
from enginesmith.pipeline.reports import fenced, summary_markdown
from enginesmith.pipeline.stages.judge import read_report
from enginesmith.pipeline.summary import Failure, RunSummary
from enginesmith.redaction import redact
from enginesmith.store import Store

log = logging.getLogger(__name__)


class _ToRunLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            run_log = get_run_logger()
        except MissingContextError:
            return
        run_log.log(record.levelno, redact(self.format(record)))


_HANDLER = _ToRunLog()


def _is_news(record: logging.LogRecord) -> bool:
    """Side by side, Prefect would warn at every stage that a timeout cannot interrupt a thread."""
    return "Timeouts in worker threads" not in record.getMessage()


def forward_logs() -> None:
    """Send the library's log lines to whichever Prefect run they are written in."""
    logging.getLogger("prefect.task_runs").addFilter(_is_news)
    library = logging.getLogger("enginesmith")
    library.addHandler(_HANDLER)
    library.setLevel(logging.INFO)
    library.propagate = False  # Prefect's root handler would print each line again, unredacted


def label_run(name: str, target: Target | None = None, title: str | None = None) -> None:
    """Name and tag the current flow run for its recipe, so that it can be found in the UI."""
    tags = {*flow_run.tags, f"recipe:{name}", *([f"gpu:{target.gpu}"] if target else [])}
    with get_client(sync_client=True) as client:
        run_id = UUID(flow_run.id)
        surviving_outages(
            lambda: client.update_flow_run(run_id, name=title or name, tags=sorted(tags))
        )


def post_artifacts(summary: RunSummary, store: Store, candidate: str | None = None) -> None:
    """Post the run's summary and, if the gate ran, its report."""
    from enginesmith.gate.render import markdown

    name = _artifact_key(" ".join(filter(None, [summary.name, summary.variant_name, candidate])))
    pages = {f"stages-{name}": summary_markdown(summary)}
    if summary.report:
        try:
            pages[f"report-{name}"] = markdown(read_report(store, summary.report))
        except EnginesmithError as error:
            log.warning("The report could not be read: %s", error)
    for key, page in pages.items():
        surviving_outages(partial(create_markdown_artifact, page, key=key))


def post_variants(runs: Sequence[RunSummary]) -> None:
    """Post what became of each variant. Their gate reports are in their subflows."""
    page = "\n".join(f"# `{run.variant_name}`\n\n{summary_markdown(run)}" for run in runs)
    key = f"stages-{_artifact_key(runs[0].name)}"
    surviving_outages(partial(create_markdown_artifact, page, key=key))


def post_text(name: str, text: str) -> None:
    """Post plain text as an artifact."""
    surviving_outages(partial(create_markdown_artifact, fenced(text), key=_artifact_key(name)))


def _artifact_key(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name)


def failed(failure: Failure, message: str | None = None) -> Any:
    """Return the state that ends a run. Raising would log a traceback for an expected error."""
    return Failed(message=message or failure.message, data=failure.error())
