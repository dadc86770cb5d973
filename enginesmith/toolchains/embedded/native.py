"""The C++ compiler, and the instructions that it may use."""

import os
import platform
import shlex
import shutil
from pathlib import Path

from enginesmith.errors import InputError

# Each level's -march and torch's vector kernels. Its "avx512" would take in AMX where it finds it.
_INSTRUCTIONS = {
    "cpu-x86-64": ("x86-64", "default"),
    "cpu-x86-64-v3": ("x86-64-v3", "avx2"),
    "cpu-x86-64-v4": ("x86-64-v4", "avx2"),
}
# torch asks for all that the building CPU has, and in 2.11 no setting changes that.
_WRAPPER = """#!/bin/sh
for word do
    shift
    [ "$word" = -march=native ] && word=-march={march}
    set -- "$@" "$word"
done
exec {compiler} "$@"
"""


def find_compiler() -> str:
    wanted = os.environ.get("CXX") or "g++"
    if found := shutil.which(wanted):
        return str(Path(found).absolute())
    raise InputError(
        f"The torch toolchain needs a C++ compiler, and '{wanted}' was not found. Install one "
        "(`apt install g++`, `dnf install gcc-c++`), or name yours in the variable CXX."
    )


def compiler_environment(device: str, folder: Path) -> dict[str, str]:
    """Variables under which compiled code runs on every machine that has `device`."""
    compiler = find_compiler()
    if platform.machine() != "x86_64":
        return {"CXX": compiler}
    march, vectors = _INSTRUCTIONS.get(device, _INSTRUCTIONS["cpu-x86-64"])
    wrapper = folder / Path(compiler).name.replace(" ", "-")  # torch knows compilers by name
    wrapper.write_text(_WRAPPER.format(march=march, compiler=shlex.quote(compiler)))
    wrapper.chmod(0o755)
    return {
        "CXX": str(wrapper),
        "ATEN_CPU_CAPABILITY": vectors,
        "TORCHINDUCTOR_VEC_ISA_OK": "1",  # skips a trial compile of each instruction set
    }
