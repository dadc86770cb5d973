"""Finds the interpreter that holds a version of TensorRT-LLM, and asks it what it has."""

import hashlib
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.gpus import gpu_name
from enginesmith.machine import Gpu, installed_version
from enginesmith.processes import run_process
from enginesmith.settings import load_settings
from enginesmith.toolchains.trtllm.explanations import last_lines
from enginesmith.toolchains.trtllm.versions import builds_engines, exact_version
from enginesmith.values import Value

SCRIPTS = Path(__file__).with_name("scripts")
LIBRARIES = ("libtensorrt_llm.so", "libnvinfer_plugin_tensorrt_llm.so")
"""An engine holds raw state of these two, so it is sure to load only with the same builds."""
_PROBE_SECONDS = 600


class BuilderFlag(Value):
    default: Any = None
    choices: tuple[str, ...] = ()


class Installation(Value):
    python: Path
    version: str
    tensorrt: str | None
    """None in a version that builds no engines, which also has no `libraries` or `flags`."""
    cuda: str
    driver: str
    gpus: tuple[Gpu, ...]
    """Those that the interpreter may use, so after CUDA_VISIBLE_DEVICES."""
    package_dir: Path
    libraries: dict[str, str]
    """The SHA-256 of each of LIBRARIES."""
    library_dirs: tuple[Path, ...]
    """Where the interpreter found what those depend on."""
    flags: dict[str, BuilderFlag]


def known_pythons() -> dict[str, Path]:
    """The interpreter for each version: those in the settings, and our own if it has one."""
    own = installed_version("tensorrt_llm")
    pythons = {own: Path(sys.executable)} if own else {}
    pythons |= load_settings().trtllm_pythons
    try:
        return {exact_version(v): path.expanduser().absolute() for v, path in pythons.items()}
    except InputError as error:
        raise InputError(f"ENGINESMITH_TRTLLM_PYTHONS: {error}") from None


def find_python(version: str) -> Path:
    pythons = known_pythons()
    if not (python := pythons.get(exact_version(version))):
        raise InputError(
            f"This machine has no TensorRT-LLM {version}"
            + (f", only {', '.join(pythons)}" if pythons else "")
            + ". Build on a GPU worker, or install it in its own environment and set "
            f'ENGINESMITH_TRTLLM_PYTHONS=\'{{"{version}": "/path/to/bin/python"}}\'.'
        )
    if not (python.is_file() and os.access(python, os.X_OK)):
        raise InputError(
            f"ENGINESMITH_TRTLLM_PYTHONS names {python} for TensorRT-LLM {version}, which is not "
            "a program. Give the path of that environment's bin/python."
        )
    return python


def activated(python: Path) -> dict[str, str | None]:
    """Variables for a child process, as if the interpreter's environment had been activated."""
    return {
        "PATH": os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)]),
        "PYTHONHOME": None,
        "HF_HUB_OFFLINE": "1",
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # .bin weights never run pickled code
    }


def probe(version: str) -> Installation:
    """Refuses an interpreter that has no GPU, or another version."""
    installed = _probe(find_python(version), os.environ.get("CUDA_VISIBLE_DEVICES"))
    if installed.version != exact_version(version):
        raise InputError(
            f"{installed.python} has TensorRT-LLM {installed.version}, not {version}. An engine "
            "loads only in the version that built it. Correct ENGINESMITH_TRTLLM_PYTHONS."
        )
    return installed


def library_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _probe(python: Path, visible_devices: str | None) -> Installation:
    with tempfile.TemporaryDirectory(prefix="enginesmith-probe-") as folder:
        report = Path(folder, "probe.json")
        outcome = run_process(
            [python, SCRIPTS / "probe.py", report],
            Path(folder, "probe.log"),
            timeout_seconds=_PROBE_SECONDS,
            env=activated(python),
            cwd=Path(folder),
        )
        if outcome.failure or not report.exists():
            raise InputError(
                f"{python} cannot load TensorRT-LLM: it {outcome.failure or 'reported nothing'}. "
                "Repair that environment, or correct ENGINESMITH_TRTLLM_PYTHONS.\n"
                + last_lines(outcome.log_tail, 3)
            )
        found = read_json(report)
    if not found["gpus"]:
        hidden = "" if visible_devices is None else f" CUDA_VISIBLE_DEVICES is {visible_devices!r}."
        raise InputError(
            f"TensorRT-LLM needs an NVIDIA GPU, and {python} sees none.{hidden} Build on a GPU "
            "worker, or check the driver with nvidia-smi."
        )
    gpus = [
        Gpu(gpu_name(name, memory), name, memory, sm, found["driver"])
        for name, memory, sm in found["gpus"]
    ]
    names = LIBRARIES if builds_engines(exact_version(found["version"])) else ()
    libraries = [Path(found["package_dir"], "libs", name) for name in names]
    if missing := [str(path) for path in libraries if not path.exists()]:
        raise InputError(f"The TensorRT-LLM of {python} lacks {missing[0]}. Install it again.")
    return Installation.model_validate(
        found
        | {"python": python, "version": exact_version(found["version"]), "gpus": gpus}
        | {"libraries": {path.name: library_digest(path) for path in libraries}}
    )
