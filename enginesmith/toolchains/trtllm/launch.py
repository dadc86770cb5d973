"""Starts one process for each rank of an engine."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from enginesmith.errors import InputError

_OPTIONS = (
    "--allow-run-as-root",  # NVIDIA's images run as root
    "--oversubscribe",  # a rank needs a GPU, not a core
    *("--bind-to", "none"),
    *("--mca", "oob_tcp_if_include", "lo"),
    *("--mca", "btl_tcp_if_include", "lo"),
)


def mpi_prefix(ranks: int | None = None) -> list[str]:
    if not (mpirun := shutil.which("mpirun")):
        raise InputError(
            "An engine with several ranks runs under mpirun, which is not on PATH. Install Open "
            "MPI, for instance with `apt-get install openmpi-bin`."
        )
    return [mpirun, *_OPTIONS, *(("-n", str(ranks)) if ranks else ())]


def mpi_command(ranks: int, command: Sequence[str | Path]) -> list[str]:
    return [*(mpi_prefix(ranks) if ranks > 1 else ()), *map(str, command)]
