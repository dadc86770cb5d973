"""Writes the torch toolchain's weight-only checkpoints: integers, with one scale for each row."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from enginesmith.checkpoint.config import checkpoint_config
from enginesmith.checkpoint.convert import read_convertible
from enginesmith.checkpoint.layout import Part, split_source, stacked_shape, stage_tensors
from enginesmith.checkpoint.source import SourceWeights
from enginesmith.files import write_json
from enginesmith.model.arrays import Array, cast
from enginesmith.values import Dtype

WEIGHT_ONLY_BITS = {"W8A16": 8, "W4A16": 4}
PLAIN_LAYOUT = {"weight_layout": "plain"}
"""Marks a config whose integers lie row by row, and not in the order of a GPU's kernels."""


def quantize_checkpoint(
    model_dir: Path, out: Path, *, bits: int, dtype: Dtype, tp_size: int = 1, pp_size: int = 1
) -> None:
    """Fill the empty folder `out`. As in TensorRT-LLM, only the layers' matrices are quantized."""
    model = read_convertible(model_dir)
    source = SourceWeights(model_dir, model)
    source.check_copies()

    def share(part: Part, rank: int) -> Array:
        top, left = part.corners[rank]
        rows = source.rows(part.source.name, top, top + part.rows, dtype)
        return rows[:, left : left + part.columns]

    for rank in range(tp_size * pp_size):
        tensors = {}
        for name, stack in stage_tensors(model, rank // tp_size, pp_size).items():
            parts = [split_source(each, tp_size, model.num_kv_heads) for each in stack]
            values = np.concatenate([share(part, rank % tp_size) for part in parts])
            values = values.reshape(stacked_shape(parts))
            if values.ndim == 2 and ".layers." in name:
                values, scales = round_rows(values, bits)
                tensors[name.removesuffix("weight") + "per_channel_scale"] = cast(scales, dtype)
                values = _pack_row_pairs(values) if bits == 4 else values
            tensors[name] = np.ascontiguousarray(values)
        save_file(tensors, out / f"rank{rank}.safetensors")
    config = checkpoint_config(model, dtype, tp_size, pp_size)
    quantization = config["quantization"] | {"quant_algo": f"W{bits}A16"}
    write_json(out / "config.json", config | PLAIN_LAYOUT | {"quantization": quantization})


def round_rows(matrix: Array, bits: int) -> tuple[Array, Array]:
    """Return a matrix as integers and each row's scale, rounded as TensorRT-LLM does."""
    wide, limit = cast(matrix, "float32"), 2 ** (bits - 1)
    scales = np.abs(wide).max(axis=1) / limit
    steps = wide / np.where(scales > 0, scales, 1)[:, None]
    nearest = np.trunc(steps + np.copysign(np.float32(0.5), steps))  # halves go away from zero
    return nearest.clip(-limit, limit - 1).astype(np.int8), scales


def _pack_row_pairs(integers: Array) -> Array:
    """Put each even row in the low four bits, and the next row in the high ones."""
    even = np.pad(integers, ((0, len(integers) % 2), (0, 0)))
    packed: Array = (even[0::2] & 15) | (even[1::2] << 4)
    return packed
