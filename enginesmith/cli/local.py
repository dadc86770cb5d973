"""Runs builds on this machine, and imports Prefect only if one of them has work to do."""

import logging
import os
from collections.abc import Sequence

from enginesmith.errors import EnginesmithError
from enginesmith.fleet.connection import check_connection, configure_prefect
from enginesmith.pipeline.runner import Runner
from enginesmith.pipeline.start import BuildRequest
from enginesmith.pipeline.summary import RunSummary
from enginesmith.store import Store

log = logging.getLogger(__name__)


def build_in_turn(requests: Sequence[BuildRequest], store: Store) -> list[RunSummary]:
    """Build one request after another, because they would compete for this machine's GPUs.

    One that fails does not stop the others.
    """
    return [_build(request, store) for request in requests]


def _build(request: BuildRequest, store: Store) -> RunSummary:
    if name := request.options.candidate or request.recipe.variant_name:
        log.info("== %s", name)
    try:
        context = request.plan(store)
    except EnginesmithError as error:
        return request.failed(error, store)
    for warning in context.plan.warnings:
        log.warning("warning: %s", warning)
    return Runner(context).complete(_run_flow)


def _run_flow(runner: Runner) -> None:
    configure_prefect()
    if os.environ.get("PREFECT_API_URL"):
        from enginesmith.flows.build import build_planned

        check_connection()
        build_planned(runner)
        return
    # Whoever has not set up Prefect gets neither its analytics nor a folder of its settings.
    with runner.context.store.scratch() as folder:
        os.environ.update(DO_NOT_TRACK="1", PREFECT_HOME=str(folder))
        from enginesmith.flows.build import build_unreported

        build_unreported(runner)
