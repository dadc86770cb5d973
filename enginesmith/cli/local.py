"""Runs builds on this machine, and starts Prefect only if one of them has work to do."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from enginesmith.errors import EnginesmithError
from enginesmith.fleet.connection import check_connection, configure_prefect
from enginesmith.fleet.temporary_server import temporary_server
from enginesmith.pipeline.runner import Runner
from enginesmith.pipeline.start import BuildRequest
from enginesmith.pipeline.summary import RunSummary
from enginesmith.store import Store

log = logging.getLogger(__name__)


class LocalBuilder:
    """Builds one request after another, because they would compete for this machine's GPUs."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._server = ExitStack()
        self._has_prefect = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    def __call__(self, requests: Sequence[BuildRequest]) -> list[RunSummary]:
        """Return the summary of each request's run. One that fails does not stop the others."""
        return [self._build(request) for request in requests]

    def _build(self, request: BuildRequest) -> RunSummary:
        if name := request.options.candidate or request.recipe.variant_name:
            log.info("== %s", name)
        try:
            context = request.plan(self._store)
        except EnginesmithError as error:
            return request.failed(error, self._store)
        for warning in context.plan.warnings:
            log.warning("warning: %s", warning)
        return Runner(context).complete(self._run_flow)

    def _run_flow(self, runner: Runner) -> None:
        wait_until_ready = None
        if not self._has_prefect:
            configure_prefect()
            wait_until_ready = check_connection
            if not os.environ.get("PREFECT_API_URL"):
                folder = self._server.enter_context(self._store.scratch())
                wait_until_ready = self._server.enter_context(temporary_server(folder))
        from enginesmith.flows.build import build_planned  # while the server starts

        if wait_until_ready:
            wait_until_ready()
        self._has_prefect = True
        build_planned(runner)
