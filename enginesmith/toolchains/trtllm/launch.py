"""Starts one process for each rank of an engine, under Open MPI 4 or 5."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.redaction import environment_without_secrets

_OPTIONS = (
    "--allow-run-as-root",  # NVIDIA's images run as root
    "--oversubscribe",  # a rank needs a GPU, not a core
    *("--bind-to", "none"),
    *("--mca", "btl_tcp_if_include", "lo"),  # the ranks reach each other over loopback only
)
# The launcher's own channel, to daemons on other machines. Open MPI 5 leaves loopback out of its
# choices when there is any other interface, and then refuses to start with this option.
_OPEN_MPI_4_OPTIONS = ("--mca", "oob_tcp_if_include", "lo")


def mpi_prefix(ranks: int | None = None) -> list[str]:
    """Return `mpirun` and the options that suit its version. Refuses a machine without one."""
    if not (mpirun := shutil.which("mpirun")):
        raise InputError(
            "An engine with several ranks runs under mpirun, which is not on PATH. Install Open "
            "MPI, for instance with `apt-get install openmpi-bin`."
        )
    older = _OPEN_MPI_4_OPTIONS if _major_version(mpirun) < 5 else ()
    return [mpirun, *_OPTIONS, *older, *(("-n", str(ranks)) if ranks else ())]


def mpi_command(ranks: int, command: Sequence[str | Path]) -> list[str]:
    """Return the command that runs `command` once for each rank. One rank needs no `mpirun`."""
    return [*(mpi_prefix(ranks) if ranks > 1 else ()), *map(str, command)]


@cache
def _major_version(mpirun: str) -> int:
    answer = subprocess.run(
        [mpirun, "--version"],
        capture_output=True,
        text=True,
        check=False,
        env=environment_without_secrets(),
    )
    said = answer.stdout + answer.stderr
    if not (version := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)\.", said)):
        first_line = said.strip().partition("\n")[0]
        raise InputError(
            f"{mpirun} is not a working Open MPI, which TensorRT-LLM is built against: "
            f"`--version` says {first_line!r}. Install Open MPI 4 or 5, and put it first on PATH."
        )
    return int(version[1])
