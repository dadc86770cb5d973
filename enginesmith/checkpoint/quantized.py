"""Reads a quantized checkpoint back into the whole matrices of the Hugging Face model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.checkpoint.layout import Part, Split, split_source, stage_tensors
from enginesmith.checkpoint.packing import LAYOUTS, Stored, Unpack, unpack_plain
from enginesmith.checkpoint.quantize import PLAIN_LAYOUT, WEIGHT_ONLY_BITS
from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.model.arrays import NUMPY_DTYPES, Array
from enginesmith.model.safetensors_file import read_header
from enginesmith.model.spec import ModelSpec
from enginesmith.model.stored import DamagedFileError, StoredTensor


class UnknownLayout(Exception):
    """A checkpoint's tensors are not stored in the way that was tried. The message says how."""


@dataclass(frozen=True)
class Matrix:
    """One quantized matrix, as the engine should multiply by it."""

    name: str
    """Its name in transformers."""
    values: Array
    steps: Array
    """For each value, the distance to the next that the format can hold."""


@dataclass(frozen=True)
class QuantizedWeights:
    """One way to read a checkpoint's quantized matrices."""

    matrices: Callable[[], Iterator[Matrix]]
    dtype: str
    """What the engine holds a matrix in once it has applied the scales."""
    is_certain: bool
    """Whether the files themselves say that this is their layout."""


def read_checkpoint_config(folder: Path) -> dict[str, Any]:
    """Return the config of a checkpoint, or of a torch engine, which holds its checkpoint."""
    config = read_json(folder / "config.json")
    model: dict[str, Any] = config.get("pretrained_config", config)
    if "mapping" not in model:
        raise InputError(f"{folder} is not a TensorRT-LLM checkpoint. Give what `convert` wrote.")
    return model


def possible_weights(folder: Path, model: ModelSpec) -> list[QuantizedWeights]:
    """Return each way in which a checkpoint of this format may be laid out."""
    config = read_checkpoint_config(folder)
    algorithm = str((config.get("quantization") or {}).get("quant_algo"))
    is_ours = PLAIN_LAYOUT.items() <= config.items() and algorithm in WEIGHT_ONLY_BITS
    ours = [partial(unpack_plain, WEIGHT_ONLY_BITS[algorithm])] if is_ours else []
    layout = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
    return [
        QuantizedWeights(partial(_matrices, folder, model, *layout, each), config["dtype"], is_ours)
        for each in ours or LAYOUTS.get(algorithm, ())
    ]


def _matrices(
    folder: Path, model: ModelSpec, tp_size: int, pp_size: int, unpack: Unpack
) -> Iterator[Matrix]:
    for stage in range(pp_size):
        ranks = [_header(folder, stage * tp_size + rank) for rank in range(tp_size)]
        for name, stack in stage_tensors(model, stage, pp_size).items():
            modules = [_module(tensors, name.removesuffix("weight")) for tensors in ranks]
            # Whatever is not quantized is taken from the original, as for any other engine.
            is_quantized = ".layers." in name or any(len(each) > 1 for each in modules)
            if len(stack[0].shape) != 2 or not is_quantized:
                continue
            parts = [split_source(each, tp_size, model.num_kv_heads) for each in stack]
            try:
                values, steps = zip(*map(unpack, modules), strict=True)
                for number, part in enumerate(parts):
                    whole = partial(_join, part, parts[:number], len(parts) > 1)
                    yield Matrix(part.source.name, whole(values), whole(steps))
            except (KeyError, ValueError, IndexError, TypeError, ZeroDivisionError):
                found = ", ".join(f"{n} {t.dtype} {list(t.shape)}" for n, t in modules[0].items())
                raise UnknownLayout(f"{name} is stored as {found or 'nothing'}") from None


def _join(part: Part, before: list[Part], is_stacked: bool, shares: tuple[Array, ...]) -> Array:
    """Put the ranks' shares together, without the padding that kernels need at the end."""
    if is_stacked:
        top = sum(each.rows for each in before)
        shares = tuple(share[top : top + part.rows] for share in shares)
    distinct = dict(zip(part.corners, shares, strict=True))  # ranks may share a KV head
    whole = np.concatenate([*distinct.values()], axis=int(part.source.split is Split.COLUMNS))
    rows, columns = part.source.shape
    return whole[:rows, :columns].reshape(rows, columns)


def _header(folder: Path, rank: int) -> dict[str, StoredTensor]:
    path = folder / f"rank{rank}.safetensors"
    try:
        return read_header(path)
    except (OSError, DamagedFileError) as error:
        raise InputError(f"Cannot read {path}: {error}. Give a whole checkpoint.") from None


def _module(tensors: dict[str, StoredTensor], prefix: str) -> Stored:
    dtypes: dict[str, Any] = NUMPY_DTYPES | dict.fromkeys(("int8", "uint8", "f8_e4m3"), np.int8)
    return {
        name.removeprefix(prefix): np.memmap(t.path, dtypes[t.dtype], "r", t.offset, t.shape or 1)
        for name, t in tensors.items()
        if name.startswith(prefix) and t.dtype in dtypes
    }
