"""Spares many runs of one engine the start of its ranks."""

from contextlib import contextmanager
from unittest import mock

from enginesmith.toolchains.embedded import runtime
from enginesmith.toolchains.embedded.session import EngineSession


@contextmanager
def kept_loaded(bundle, log, compiled=False):
    """Embedded runtimes borrow one session for this engine, and return it without adapters."""

    @contextmanager
    def borrow(folder, *arguments, **options):
        if folder != bundle.engine_dir:
            with EngineSession(folder, *arguments, **options) as own:
                yield own
            return
        yield session
        for task_id in range(len(bundle.adapters)):
            session.drop_adapter(task_id)

    with (
        EngineSession(bundle.engine_dir, log, compiled=compiled) as session,
        mock.patch.object(runtime, "EngineSession", borrow),
    ):
        yield
