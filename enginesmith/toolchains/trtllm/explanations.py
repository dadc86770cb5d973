"""Turns the logs of TensorRT-LLM's common failures into advice."""

import re

from enginesmith.processes import Outcome

# The first match wins, so causes come before their general symptoms.
_ADVICE = {
    r"out of memory|OutOfMemory|cudaErrorMemoryAllocation|insufficient (device )?memory": (
        "The GPU ran out of memory. Check with nvidia-smi that nothing else is using it; then "
        "lower max_num_tokens, max_batch_size or max_seq_len, or raise tp_size."
    ),
    r"MemoryError|std::bad_alloc|BrokenProcessPool|signal 9 \(Killed\)": (
        "The machine most likely ran out of memory. Use a worker with what `enginesmith plan` "
        "estimates, lower `workers`, or raise tp_size so that each rank is smaller."
    ),
    r"No space left on device": "The disk is full. Free space under ENGINESMITH_HOME.",
    r"Head size \d+ is not supported": (
        "TensorRT-LLM has no attention kernel for this model's head size. Try a later version."
    ),
    r"tensor volume|[Vv]olume exceeds": (
        "A tensor would exceed TensorRT's 2^31 elements. Lower max_num_tokens or max_batch_size."
    ),
    r"d == a \+ length|Expected length|Serialization assertion|engine plan file is not compatible"
    r"|undefined symbol": (
        "The engine and these libraries come from different builds of TensorRT-LLM or TensorRT. "
        "Compare them with `enginesmith doctor DEST`, and check LD_LIBRARY_PATH."
    ),
    r"generated on an incompatible device|no kernel image is available": (
        "The engine or the libraries were built for another kind of GPU. Build for this one."
    ),
    r"lora_weights has to few values": (
        "The C++ runtime expects this LoRA module to be wider than it is, a defect of 0.16 with "
        "grouped-query models. Use a later version, or give the adapter `merge: true`."
    ),
    r"lora module \w+ not enabled|Invalid low_rank": (
        "The adapter does not fit the engine's lora_target_modules or max_lora_rank. Build the "
        "engine from a recipe that lists it."
    ),
    r"LoRA task \d+ not found in cache": "The first request for a task id must carry its weights.",
    r"mpiSize == tp \* pp|invalid device ordinal": (
        "The engine needs one MPI rank and one visible GPU for each of its TP x PP ranks."
    ),
    r"Required but not provided tensors|Provided but not (required|expected) tensors": (
        "The checkpoint's tensors are not those that this version expects for the architecture."
    ),
    r"is not supported in TRT-LLM yet|does not support from_hugging_face|Unsupported model arch": (
        "This version of TensorRT-LLM cannot convert this architecture. Try a later one."
    ),
    r"trust_remote_code": "The model needs its repository's code, which enginesmith never runs.",
    r"No module named 'modelopt'": "Calibration needs nvidia-modelopt beside TensorRT-LLM.",
}


def advice_for(log: str) -> str:
    """Empty for a failure that we do not know."""
    return next((advice for sign, advice in _ADVICE.items() if re.search(sign, log)), "")


def last_lines(log: str, count: int) -> str:
    return "\n".join(line[:400] for line in log.strip().splitlines()[-count:])


def explain(program: str, outcome: Outcome) -> str:
    """One line on why a process failed."""
    killed = outcome.returncode in (-9, 128 + 9) and "timed out" not in str(outcome.failure)
    advice = advice_for("signal 9 (Killed)" if killed else outcome.log_tail)
    return f"{program} {outcome.failure}. {advice}".strip()
