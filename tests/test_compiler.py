"""The variable CXX, as build machines set it."""

import os
import subprocess

import pytest

from enginesmith.errors import InputError
from enginesmith.toolchains.compiler import compiler_name, find_compiler
from enginesmith.toolchains.embedded.native import compiler_environment


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A launcher that reports its arguments, and two compilers."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("ccache", "clang++", "my g++"):
        (folder / name).write_text('#!/bin/sh\necho "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.mark.parametrize(
    ("written", "command", "name"),
    [
        ("ccache clang++", ["ccache", "clang++"], "clang++"),
        (" clang++  -B /opt/bin ", ["clang++", "-B", "/opt/bin"], "clang++"),
        ("my g++", ["my g++"], "my g++"),
        ("ccache 'my g++' -m64", ["ccache", "my g++", "-m64"], "my g++"),
    ],
)
def test_cxx_is_read_as_a_command(programs, monkeypatch, written, command, name):
    monkeypatch.setenv("CXX", written)
    assert find_compiler() == [str(programs / command[0]), *command[1:]]
    assert compiler_name(find_compiler()) == name


@pytest.mark.parametrize(
    ("written", "words"), [("no-cache g++", "'no-cache' was not found"), ("'g++", "not a command")]
)
def test_a_cxx_that_cannot_run_is_named(monkeypatch, written, words):
    monkeypatch.setenv("CXX", written)
    with pytest.raises(InputError, match=words):
        find_compiler()


@pytest.mark.integration
def test_torch_gets_one_program_that_runs_the_whole_command(programs, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "ccache clang++ -m64")
    wrapper = compiler_environment("cpu-x86-64", tmp_path)["CXX"]
    assert wrapper.endswith("/clang++")
    assert subprocess.check_output([wrapper, "a.cpp"], text=True) == "clang++ -m64 a.cpp\n"
