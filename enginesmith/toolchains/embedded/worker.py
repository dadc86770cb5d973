"""The rank processes. Run as a module with a folder, a mode and their sockets.

It imports torch once and forks each rank, then ends as the first rank to end did.
"""

import os
import pickle
import signal
import socket
import sys
import traceback
from io import BufferedRWPair
from pathlib import Path
from typing import NoReturn

import torch

from enginesmith.errors import EnginesmithError, StageError
from enginesmith.gpus import gpu_name
from enginesmith.machine import Gpu, local_cpu_levels
from enginesmith.processes import describe_exit
from enginesmith.toolchains.embedded.collectives import Collectives, Wiring
from enginesmith.toolchains.embedded.config import EngineConfig, read_config
from enginesmith.toolchains.embedded.messages import DropAdapter, Failed, LoadAdapter, Ready, Step
from enginesmith.toolchains.embedded.shard import Shard, compiled_blocks, eager_blocks
from enginesmith.toolchains.embedded.weights import RankWeights


def _choose_device(config: EngineConfig, rank: int) -> tuple[torch.device, list[str]]:
    """Where this rank runs, and the targets whose compiled code runs there."""
    built_for_cpu = config.built_for and config.built_for["device"].startswith("cpu")
    if built_for_cpu or not torch.cuda.is_available():
        return torch.device("cpu"), local_cpu_levels()
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    gpu = torch.cuda.get_device_properties(device)
    name, sm = gpu_name(gpu.name, gpu.total_memory), gpu.major * 10 + gpu.minor
    target = config.built_for["device"] if config.built_for else name
    return device, [Gpu(name, gpu.name, gpu.total_memory, sm, "").name_for(target)]


def _check_loadable(config: EngineConfig, folder: Path, targets: list[str]) -> None:
    """Native code for another torch or another processor would crash rather than fail."""
    if not config.built_for:
        raise StageError(f"{folder} is a checkpoint, which has no compiled code. Build it first.")
    built, loaded = config.built_for["torch"], str(torch.__version__)
    # Code for a CPU needs only the same release. Code for a GPU also links to that build's CUDA.
    on_cpu = config.built_for["device"].startswith("cpu")
    if built != loaded and not (on_cpu and built.partition("+")[0] == loaded.partition("+")[0]):
        raise StageError(
            f"Library version mismatch: the engine was built with torch {built}, but torch "
            f"{loaded} is loaded. Install torch {built}, or build the engine again."
        )
    if config.built_for["device"] not in targets:
        raise StageError(
            f"The engine was built for {config.built_for['device']}, but this machine has "
            f"{targets[-1]}. Build it again for this machine."
        )


def _reply(owner: BufferedRWPair, message: object) -> None:
    owner.write(pickle.dumps(message))
    owner.flush()


def _serve(owner: BufferedRWPair, folder: Path, compiled: bool, wiring: Wiring, rank: int) -> None:
    config = read_config(folder)
    device, targets = _choose_device(config, rank)
    if compiled:
        _check_loadable(config, folder, targets)
    blocks = compiled_blocks(folder, device) if compiled else eager_blocks(config.shape)
    weights = RankWeights(folder, config.shape, rank, device, compiled)
    shard = Shard(config.shape, weights, blocks, Collectives(wiring, rank), device)
    print(f"Rank {rank} is ready on {device}, as process {os.getpid()}.")
    _reply(owner, Ready({"torch": str(torch.__version__), "device": targets[-1]}))
    while owner.peek(1):
        scores = None
        match order := pickle.load(owner):
            case Step(rows):
                scores = shard.step(rows)
            case LoadAdapter():
                weights.load_adapter(order)
            case DropAdapter(adapter):
                weights.drop_adapter(adapter)
        _reply(owner, scores)


def _run_rank(folder: Path, compiled: bool, wiring: Wiring, rank: int, descriptor: int) -> NoReturn:
    status = 1
    owner = socket.socket(fileno=descriptor).makefile("rwb")
    try:
        with torch.inference_mode():
            _serve(owner, folder, compiled, wiring, rank)
        status = 0
    except EnginesmithError as error:
        print(f"Rank {rank}: {error}")
        _reply(owner, Failed(str(error)))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).partition("\n")[0]
        _reply(owner, Failed(f"Rank {rank} failed with {type(error).__name__}: {first_line}"))
    finally:
        os._exit(status)


def main(folder: str, mode: str, *sockets: str) -> NoReturn:
    descriptors, ranks = [int(text) for text in sockets], {}
    wiring = Wiring(read_config(Path(folder)).shape)
    for rank, descriptor in enumerate(descriptors):
        if (pid := os.fork()) == 0:
            for other in descriptors[rank + 1 :]:
                os.close(other)
            _run_rank(Path(folder), mode == "compiled", wiring, rank, descriptor)
        os.close(descriptor)
        ranks[pid] = rank
    pid, status = os.wait()
    if code := os.waitstatus_to_exitcode(status):
        print(f"Rank {ranks[pid]} {describe_exit(code)}.")
    if code < 0:
        signal.raise_signal(-code)
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
