import os
from importlib import import_module

import standin

if not standin.gpus():
    raise ImportError("libcuda.so.1: cannot open shared object file: No such file or directory")

__version__ = standin.VERSION
print(f"[TensorRT-LLM] TensorRT-LLM version: {__version__}")

_HOMES = {"AutoModelForCausalLM": "_convert", "Mapping": "_convert"}
if not standin.IS_OLD:
    _HOMES |= {"LLM": "_llm", "SamplingParams": "_llm"}


def __getattr__(name):
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(import_module(f"tensorrt_llm.{_HOMES[name]}"), name)


def mpi_rank():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))


def mpi_world_size():
    return int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
