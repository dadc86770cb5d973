"""The options that each version of Open MPI gets."""

import os
import subprocess

import pytest

from enginesmith.errors import InputError
from enginesmith.toolchains.trtllm.launch import mpi_command

pytestmark = pytest.mark.integration


def install_mpirun(folder, monkeypatch, version_text):
    (folder / "mpirun").write_text(f"#!/bin/sh\necho '{version_text}'\n")
    (folder / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_the_installed_mpirun_starts_ranks_that_keep_to_loopback():
    report = ["sh", "-c", "echo $OMPI_COMM_WORLD_RANK $OMPI_MCA_btl_tcp_if_include"]
    said = subprocess.run(mpi_command(2, report), capture_output=True, text=True, check=True)
    assert sorted(said.stdout.splitlines()) == ["0 lo", "1 lo"]


@pytest.mark.parametrize(
    ("version_text", "takes_it"),
    [
        ("mpirun (Open MPI) 4.1.7rc1", True),
        ("mpirun (OpenRTE) 4.1.4", True),
        ("mpirun (Open MPI) 5.0.11", False),
    ],
)
def test_only_open_mpi_4_is_given_an_interface_for_its_launcher(
    tmp_path, monkeypatch, version_text, takes_it
):
    install_mpirun(tmp_path, monkeypatch, version_text)
    assert ("oob_tcp_if_include" in mpi_command(2, ["true"])) == takes_it


def test_another_mpi_is_named(tmp_path, monkeypatch):
    install_mpirun(tmp_path, monkeypatch, "HYDRA build details:")
    with pytest.raises(InputError, match=r"not a working Open MPI.*HYDRA"):
        mpi_command(2, ["true"])
