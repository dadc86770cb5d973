"""Where Triton comes from: NVIDIA's image for tensorrt_llm, and the pytriton wheel for torch."""

import importlib.metadata
import importlib.util
import logging
import os
import platform
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import enginesmith
from enginesmith.errors import InputError, StageError
from enginesmith.files import new_folder
from enginesmith.machine import ToolchainName
from enginesmith.processes import run_process

logger = logging.getLogger(__name__)

# This wheel holds Triton 2.51.0 and its Python backend, which works only with NumPy 1.
PINS = ("nvidia-pytriton==0.7.0", "numpy==1.26.4")
_PYTHONS = ("3.11", "3.12")  # those that have both a stub and NumPy 1
_OLDEST_GLIBC = (2, 35)
_PYTHON = sysconfig.get_python_version()
_INSTALL_SECONDS = 900


def image_tritonserver() -> Path | None:
    """NVIDIA's own server, the only one with the tensorrtllm backend."""
    search = os.pathsep.join([os.environ.get("PATH", ""), "/opt/tritonserver/bin"])
    found = shutil.which("tritonserver", path=search)
    return Path(found).absolute() if found else None


def triton_version(toolchain: ToolchainName) -> str:
    """Return the versions of what would serve a toolchain's release here, or "" if unknown."""
    with suppress(OSError, importlib.metadata.PackageNotFoundError):
        if toolchain == "torch":
            return f"{PINS[0]} torch=={importlib.metadata.version('torch')}"
        if server := image_tritonserver():
            return (server.resolve().parent.parent / "TRITON_VERSION").read_text("utf-8").strip()
    return ""


def why_unavailable(toolchain: ToolchainName = "torch") -> str | None:
    """Return the reason that this machine cannot run Triton for a toolchain, or None if it can."""
    if toolchain == "tensorrt_llm":
        if image_tritonserver():
            return None
        return (
            "tritonserver is not on PATH. A tensorrt_llm release is served in NVIDIA's "
            "tritonserver:<tag>-trtllm-python-py3 image for its version."
        )
    libc, version = platform.libc_ver()
    glibc = tuple(map(int, version.split(".")[:2])) if libc == "glibc" else ()
    if glibc < _OLDEST_GLIBC or platform.machine() not in ("x86_64", "aarch64"):
        return "NVIDIA's Triton wheel needs x86-64 or ARM64 Linux with glibc 2.35 or newer."
    if _PYTHON not in _PYTHONS:
        return f"NVIDIA's Triton wheel needs Python {' or '.join(_PYTHONS)}, not {_PYTHON}."
    if not _libpython():
        return (
            f"Triton needs libpython{_PYTHON}.so.1.0, which this Python lacks. Install it (on "
            f"Debian, libpython{_PYTHON}), or use a Python built with --enable-shared."
        )
    if not all(map(importlib.util.find_spec, ("torch", "tokenizers"))):
        return "Serving a torch release needs: pip install 'enginesmith[pipeline]'."
    return None


def install_triton() -> Path:
    """The folder that holds the pinned wheels. The first caller fills it; others wait."""
    # Every fetch imports this module, and these two are slow to import.
    from filelock import FileLock

    from enginesmith.settings import load_settings

    if reason := why_unavailable():
        raise InputError(reason)
    versions = "-".join(pin.partition("==")[2] for pin in PINS)
    folder = load_settings().tools_dir / f"triton-{versions}-py{_PYTHON}-{platform.machine()}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not folder.is_dir():
                logger.info("Setting up Triton in %s (once).", folder)
                with new_folder(folder) as partial:
                    _install(partial)
    return folder


def _install(folder: Path) -> None:
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install", "--no-compile"]
    elif uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", sys.executable]
    else:
        raise InputError("Setting up Triton needs pip or uv. Run `python -m ensurepip`.")
    command = [*installer, "--no-deps", "--only-binary", ":all:", "--target", str(folder), *PINS]
    # The user's constraints are for enginesmith's own environment, which has NumPy 2.
    unset = dict.fromkeys(("PIP_CONSTRAINT", "UV_CONSTRAINT", "PIP_USER"))
    log = folder / "install.log"
    outcome = run_process(command, log, timeout_seconds=_INSTALL_SECONDS, env=unset)
    if outcome.failure:
        reason = " ".join(outcome.log_tail.splitlines()[-2:])
        raise StageError(
            f"Installing {' and '.join(PINS)} {outcome.failure}: {reason} Check that pip reaches "
            "a package index, or point ENGINESMITH_TOOLS at a folder set up elsewhere."
        )
    server = folder / "pytriton" / "tritonserver"
    stub = server / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    shutil.copy(stub, server / "backends" / "python")


def embedded_triton(scratch: Path) -> tuple[list[str], dict[str, str | None]]:
    """The start of the server's command, and its environment variables.

    The Python models get an environment in `scratch`: NumPy 1 in front of all that this process
    can import. Triton hands paths to a shell unquoted, so it sees only links in `scratch`.
    """
    installed = install_triton()
    (scratch / "wheels").symlink_to(installed)
    environment = scratch / "python"
    site_packages = environment / "lib" / f"python{_PYTHON}" / "site-packages"
    for folder in (site_packages, environment / "bin"):
        folder.mkdir(parents=True)
    interpreter = Path(sys.executable).resolve()
    (environment / "bin" / "python3").symlink_to(interpreter)
    (environment / "pyvenv.cfg").write_bytes(b"home = " + os.fsencode(interpreter.parent) + b"\n")
    if libpython := _libpython():
        (environment / "lib" / libpython.name).symlink_to(libpython)
    folders = [installed, Path(enginesmith.__file__).parent.parent, *map(Path, sys.path[1:])]
    encoded = [os.fsencode(folder.absolute()) for folder in folders]
    (site_packages / "enginesmith.pth").write_text(
        f"import os, sys; sys.path += map(os.fsdecode, {encoded!r})\n"
    )

    def in_front(variable: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    server = scratch / "wheels" / "pytriton" / "tritonserver"
    command = [str(server / "bin" / "tritonserver"), f"--backend-directory={server / 'backends'}"]
    return command, {
        "PATH": in_front("PATH", environment / "bin"),
        "LD_LIBRARY_PATH": in_front("LD_LIBRARY_PATH", environment / "lib"),
        "ENGINESMITH_RANK_PYTHON": sys.executable,
    }


def _libpython() -> Path | None:
    folders = [sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")]
    folders.append(Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or ""))
    paths = [Path(folder, f"libpython{_PYTHON}.so.1.0") for folder in folders if folder]
    return next((path for path in paths if path.exists()), None)
