"""A private Prefect server for tests and benchmarks.

Prefect's own temporary server survives a killed flow, and concurrent ones share one database.
"""

import contextlib
import os
import secrets
import shutil
import socket
import sqlite3
import sys
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from enginesmith.errors import StageError
from enginesmith.files import write_atomically
from enginesmith.machine import installed_version
from enginesmith.processes import Child
from enginesmith.settings import load_settings
from enginesmith.startup import module_command

_START_SECONDS = 600
_QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_LOGGING_TO_API_ENABLED": "false",
}


@contextlib.contextmanager
def temporary_server(folder: Path) -> Iterator[Callable[[], None]]:
    """Enter before importing Prefect; then call what it yields, to wait until it answers."""
    database = folder / "prefect.db"
    # Migrating a new database takes longer than the rest of the start.
    migrated = load_settings().tools_dir / "prefect" / f"{installed_version('prefect')}.db"
    if is_migrated := migrated.exists():
        shutil.copyfile(migrated, database)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # uvicorn takes a passed socket for a Unix one, and would leave each reply 40 ms late.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        password = f"enginesmith:{secrets.token_hex()}"
        os.environ.update(
            _QUIET, PREFECT_HOME=str(folder), PREFECT_API_URL=url, PREFECT_API_AUTH_STRING=password
        )
        os.environ["no_proxy"] = (
            f"127.0.0.1,{os.environ.get('no_proxy') or os.environ.get('NO_PROXY', '')}"
        )
        server = Child(
            [
                *module_command("uvicorn"),
                *("--fd", str(listener.fileno())),
                *("--factory", "prefect.server.api.server:create_app", "--log-level", "error"),
            ],
            folder / "server.log",
            env={
                "PREFECT__SERVER_EPHEMERAL": "1",
                "PREFECT__SERVER_FINAL": "1",
                "PREFECT_UI_ENABLED": "0",
                "PREFECT_API_BLOCKS_REGISTER_ON_START": "0",
                "PREFECT_SERVER_API_AUTH_STRING": password,
                "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
                "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(not is_migrated),
            },
            pass_fds=[listener.fileno()],
            grace_seconds=0,
        )

    def wait_until_ready() -> None:
        try:
            # The socket already listens, so this one request waits for the start.
            urllib.request.urlopen(f"{url}/health", timeout=_START_SECONDS).close()
        except OSError as error:
            server.close()
            raise StageError(
                f"Prefect's server did not start ({error}):\n{server.tail()}"
            ) from None
        if not is_migrated:
            with contextlib.closing(sqlite3.connect(database)) as connection:
                write_atomically(migrated, connection.serialize())

    with server:
        try:
            yield wait_until_ready
        finally:
            if events := sys.modules.get("prefect.events.worker"):
                events.EventsWorker.drain_all(timeout=10)  # else it retries for minutes at exit
