"""A strict stand-in for TensorRT-LLM 0.16, 1.2 and 1.3, in a virtual environment of its own.

It rejects what the chosen version lacks, copies its documented quirks and defects, and really
computes, with NumPy, from the checkpoint and the LoRA arrays. It shares no code with enginesmith.
"""

import json
import shutil
import subprocess
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import numpy
import yaml

HERE = Path(__file__).parent
BOARDS = {
    "A100-80GB": ("NVIDIA A100-SXM4-80GB", 80, 80),
    "A100-40GB": ("NVIDIA A100-PCIE-40GB", 40, 80),
    "A10": ("NVIDIA A10", 22, 86),
    "H100-80GB": ("NVIDIA H100 80GB HBM3", 79, 90),
}


@dataclass(frozen=True)
class Worker:
    root: Path
    version: str

    @property
    def python(self):
        return self.root / "bin" / "python"

    @property
    def site(self):
        return Path(sysconfig.get_path("purelib", "venv", {"base": str(self.root)}))

    @property
    def env(self):
        """The variables that make a process this worker."""
        return {
            "ENGINESMITH_TRTLLM_PYTHONS": json.dumps({self.version: str(self.python)}),
            "CPLUS_INCLUDE_PATH": str(self.root / "source" / "include"),
        }

    def calls(self, what):
        """What was asked of `build`, `convert`, `load`, `serve` and so on, oldest first."""
        path = self.root / "calls.jsonl"
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [row for row in rows if row["what"] == what]

    def configure(self, **settings):
        """See `read_settings` in site/standin.py."""
        path = self.root / "standin.json"
        earlier = json.loads(path.read_text()) if path.exists() else {}
        path.with_suffix(".new").write_text(json.dumps(earlier | settings))
        path.with_suffix(".new").replace(path)  # a running server may be reading it


def install_worker(root, version="1.2.1", gpu="A100-80GB", gpu_count=2, native=False, **settings):
    """With `native`, it also has the headers and C++ libraries of the executor runtime."""
    venv.create(root, symlinks=True)
    worker = Worker(root, version)
    shutil.copytree(HERE / "site", worker.site, dirs_exist_ok=True)
    for folder in Path(numpy.__file__).parent.parent.glob("numpy*"):
        (worker.site / folder.name).symlink_to(folder)
    (worker.site / "yaml").symlink_to(Path(yaml.__file__).parent)
    worker.configure(**{"version": version, "gpus": [BOARDS[gpu]] * gpu_count} | settings)
    if version >= "1.3":
        for name in ("tensorrt.py", "tensorrt_llm/commands/build.py", "tensorrt_llm/runtime.py"):
            (worker.site / name).unlink()
        return worker
    libs = worker.site / "tensorrt_llm" / "libs"
    libs.mkdir()
    if native:
        shutil.copytree(HERE / "include", root / "source" / "include")  # no wheel has them
        compile_libraries(libs, worker, build=version)
    else:
        for name in ("libtensorrt_llm.so", "libnvinfer_plugin_tensorrt_llm.so"):
            (libs / name).write_text(f"{name} {version}")
    return worker


def compile_libraries(folder, worker, build):
    """An engine loads only in libraries whose `build` is the version that built it."""
    command = ["g++", "-std=c++17", "-shared", "-fPIC", f"-I{HERE / 'include'}"]
    definitions = [f'-DPYTHON="{worker.python}"', f'-DBUILD="{build}"']
    for source, library in (
        ("executor", "tensorrt_llm"),
        ("plugins", "nvinfer_plugin_tensorrt_llm"),
    ):
        output = ["-o", folder / f"lib{library}.so"]
        subprocess.run([*command, *definitions, HERE / f"{source}.cpp", *output], check=True)
