"""Reports this environment's GPUs, versions and builder flags. Usage: probe.py REPORT.json"""

import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Any

DEPENDENCIES = re.compile(r"/lib(nvinfer|cublas|cudart|nccl|mpi|torch|c10|nvrtc|python3)[^/]*\.so")


def visible_gpus() -> list[tuple[str, int, int]]:
    import torch

    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(d.name, d.total_memory, d.major * 10 + d.minor) for d in devices]


def driver_version() -> str:
    import pynvml

    pynvml.nvmlInit()
    version = pynvml.nvmlSystemGetDriverVersion()
    return version.decode() if isinstance(version, bytes) else str(version)


def builder_flags() -> dict[str, Any]:
    from tensorrt_llm.commands.build import parse_arguments

    return {
        action.dest: {
            "default": action.default
            if isinstance(action.default, int | str) and action.default != "==SUPPRESS=="
            else None,
            "choices": [str(choice) for choice in action.choices or ()],
        }
        for action in parse_arguments()._actions
        if action.dest != "help"
    }


def library_dirs() -> list[str]:
    """Wheels keep CUDA and TensorRT where only Python would look."""
    paths = [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    return sorted({str(Path(path).parent) for path in paths if DEPENDENCIES.search(path)})


def describe() -> dict[str, Any]:
    if importlib.util.find_spec("tensorrt_llm") is None:
        sys.exit("It has no package named tensorrt_llm.")
    # First, because without a GPU the imports below fail with far less helpful messages.
    if not (gpus := visible_gpus()):
        return {"gpus": []}
    import tensorrt_llm
    import torch

    has_builder = importlib.util.find_spec("tensorrt_llm.commands.build") is not None
    return {
        "gpus": gpus,
        "driver": driver_version(),
        "cuda": torch.version.cuda,
        "tensorrt": importlib.import_module("tensorrt").__version__ if has_builder else None,
        "version": tensorrt_llm.__version__,
        "package_dir": str(Path(tensorrt_llm.__file__).parent),
        "flags": builder_flags() if has_builder else {},
        "library_dirs": library_dirs(),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(describe()))
