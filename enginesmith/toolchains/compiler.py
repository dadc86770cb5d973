"""Finds the C++ compiler that both toolchains use."""

import os
import shlex
import shutil
from pathlib import Path

from enginesmith.errors import InputError


def find_compiler() -> list[str]:
    """Return the command that CXX holds, such as `ccache g++`, or else `g++`.

    The value is split as a shell would split it, unless the whole of it names a program.
    """
    wanted = os.environ.get("CXX", "").strip() or "g++"
    try:
        program, *arguments = [wanted] if shutil.which(wanted) else shlex.split(wanted)
    except ValueError as error:
        raise InputError(f"CXX is {wanted!r}, which is not a command: {error}.") from None
    if not (found := shutil.which(program)):
        raise InputError(
            f"A C++ compiler is needed, and '{program}' was not found. Install g++ "
            "(`apt install g++`, `dnf install gcc-c++`), or name yours in the variable CXX."
        )
    return [str(Path(found).absolute()), *arguments]


def compiler_name(command: list[str]) -> str:
    """Return the file name of the compiler itself, past a launcher such as ccache."""
    programs = [word for word in command if shutil.which(word)]
    return Path(programs[-1]).name
