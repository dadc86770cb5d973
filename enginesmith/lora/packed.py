"""The two arrays in which TensorRT-LLM takes an adapter. They do not depend on TP or PP."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginesmith.errors import InputError
from enginesmith.lora.modules import BY_ID, Module
from enginesmith.lora.tensors import Update
from enginesmith.model.arrays import NUMPY_DTYPES, Array, as_bytes
from enginesmith.model.spec import ModelSpec
from enginesmith.values import Dtype

WEIGHTS_FILE = "model.lora_weights.npy"
CONFIG_FILE = "model.lora_config.npy"

# The format has no bfloat16, so that is stored as opaque pairs of bytes.
_STORED_AS = {"bfloat16": "|V2", "float16": "<f2", "float32": "<f4"}


@dataclass(frozen=True)
class Packed:
    weights: Array
    """[rows, width]: A [rank, in], then scaled B [out, rank], then zeros."""
    config: Array
    """[rows, 3] int32: module id, layer, rank."""

    def unpack(self, model: ModelSpec) -> Iterator[tuple[int, Module, Array, Array]]:
        """Each row's layer, module, A and scaled B."""
        for (module_id, layer, rank), row in zip(self.config.tolist(), self.weights, strict=True):
            module = BY_ID[module_id]
            outputs, inputs = module.shape(model)
            a, b, _ = np.split(row, [rank * inputs, rank * (inputs + outputs)])
            yield layer, module, a.reshape(rank, inputs), b.reshape(outputs, rank)


def write_packed(updates: Sequence[Update], folder: Path, dtype: Dtype) -> None:
    rows = [[u.target.module.id, u.target.layer, u.target.rank] for u in updates]
    np.save(folder / CONFIG_FILE, np.array([rows], "<i4"))
    width = max(u.target.rank * (u.a.shape[1] + u.b.shape[0]) for u in updates)
    header = {"descr": _STORED_AS[dtype], "fortran_order": False, "shape": (1, len(rows), width)}
    with (folder / WEIGHTS_FILE).open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for update in updates:
            row = update.packed_row(dtype)
            file.write(as_bytes(row))
            file.write(bytes((width - row.size) * row.itemsize))


def read_packed(folder: Path) -> Packed:
    """The weights are mapped, read-only."""
    try:
        weights = np.load(folder / WEIGHTS_FILE, mmap_mode="r")
        config = np.load(folder / CONFIG_FILE)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{folder} holds no intact packed adapter: {error}. Make one with `convert-lora`."
        ) from None
    if weights.ndim != 3 or weights.shape[0] != 1 or config.shape != (*weights.shape[:2], 3):
        raise InputError(
            f"The arrays in {folder} have shapes {weights.shape} and {config.shape}, not "
            "(1, rows, width) and (1, rows, 3). Make them again with `convert-lora`."
        )
    if weights.dtype.kind == "V":
        weights = weights.view(NUMPY_DTYPES["bfloat16"])
    return Packed(np.asarray(weights[0]), config[0])
