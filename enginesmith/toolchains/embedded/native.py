"""Holds the C++ compiler to the instructions that the target has."""

import platform
import shlex
from pathlib import Path

from enginesmith.toolchains.compiler import compiler_name, find_compiler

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


def compiler_environment(device: str, folder: Path) -> dict[str, str]:
    """Variables under which compiled code runs on every machine that has `device`."""
    compiler = find_compiler()
    march, vectors = _INSTRUCTIONS.get(device, _INSTRUCTIONS["cpu-x86-64"])
    is_x86 = platform.machine() == "x86_64"
    # torch takes one program for CXX, and knows compilers by name.
    wrapper = folder / compiler_name(compiler).replace(" ", "-")
    script = _WRAPPER.format(march=march if is_x86 else "native", compiler=shlex.join(compiler))
    wrapper.write_text(script)
    wrapper.chmod(0o755)
    if not is_x86:
        return {"CXX": str(wrapper)}
    return {
        "CXX": str(wrapper),
        "ATEN_CPU_CAPABILITY": vectors,
        "TORCHINDUCTOR_VEC_ISA_OK": "1",  # skips a trial compile of each instruction set
    }
