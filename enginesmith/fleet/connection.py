"""Talking to a Prefect server from the command line."""

import os

from enginesmith.errors import InputError
from enginesmith.redaction import redact

HEARTBEAT = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30"}
"""The automation in crashed-runs.yaml takes 90 s of silence for death."""


def configure_prefect() -> None:
    """Call before importing it. Its tracebacks leave the console, and stay in the run's log."""
    os.environ.update(HEARTBEAT)
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


def check_connection() -> None:
    from prefect import get_client
    from prefect.settings import get_current_settings

    url = get_current_settings().api.url
    if not url:
        raise InputError("No Prefect server is set. Set PREFECT_API_URL, or try `make stack`.")
    try:
        with get_client(sync_client=True) as client:
            client.read_work_pools(limit=1)
    except Exception as error:  # the HTTP library's errors are not part of Prefect's interface
        raise InputError(
            f"The Prefect server at {redact(url)} does not answer: {error}. Check "
            "PREFECT_API_URL and PREFECT_API_AUTH_STRING."
        ) from None
