"""Talking to a Prefect server that may be down for a while."""

import logging
import os
from collections.abc import Callable
from typing import TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from enginesmith.errors import InputError, TransientError
from enginesmith.redaction import redact

log = logging.getLogger(__name__)

R = TypeVar("R")

_LONGEST_OUTAGE_SECONDS = 900
_HEARTBEAT = "PREFECT_FLOWS_HEARTBEAT_FREQUENCY"

RUN_SETTINGS = {
    # The automation in crashed-runs.yaml takes five missed heartbeats for death.
    _HEARTBEAT: "30",
    # Prefect's own requests then outlast a server that restarts, or a proxy that answers 5xx.
    "PREFECT_CLIENT_MAX_RETRIES": "7",
    "PREFECT_CLIENT_RETRY_EXTRA_CODES": "500,504",
}
"""Prefect's settings for every run on a work pool."""


def configure_prefect() -> None:
    """Call before importing it. Its tracebacks leave the console, and stay in the run's log."""
    os.environ[_HEARTBEAT] = RUN_SETTINGS[_HEARTBEAT]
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


def surviving_outages(request: Callable[[], R]) -> R:
    """Repeat a request while the Prefect server or the store is unreachable or answers 5xx."""
    try:
        return Retrying(
            retry=retry_if_exception(_is_outage),
            stop=stop_after_delay(_LONGEST_OUTAGE_SECONDS),
            wait=wait_exponential(max=15),
            reraise=True,
        )(request)
    except Exception as error:
        if _is_outage(error):
            raise TransientError(f"No answer for {_LONGEST_OUTAGE_SECONDS} s: {error}") from None
        raise


def _is_outage(error: BaseException) -> bool:
    import httpx

    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code == 429
    return isinstance(error, httpx.TransportError | TransientError)
