"""Quantized checkpoints are read back as the matrices that an engine multiplies by."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from enginesmith.checkpoint.packing import LAYOUTS, unpack_awq, unpack_fp8
from enginesmith.checkpoint.quantize import quantize_checkpoint, round_rows
from enginesmith.checkpoint.quantized import UnknownLayout, possible_weights
from enginesmith.checkpoint.source import SourceWeights
from enginesmith.errors import InputError
from enginesmith.model.config import read_model
from tests.support.models import FIXTURES

MODEL = FIXTURES / "models/llama-gqa"


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("sm", "layout"), [(80, 0), (90, 1)])
def test_weight_only_layouts_are_those_that_upstream_writes(bits, sm, layout):
    """The file holds what TensorRT-LLM 0.16's compiled `symmetric_quantize` made of a matrix."""
    golden, algorithm = load_file(FIXTURES / "weight-only-layouts.safetensors"), f"W{bits}A16"
    stored = {
        name: golden[f"sm{sm}.{algorithm}.{name}"] for name in ("weight", "per_channel_scale")
    }
    values, _ = LAYOUTS[algorithm][layout](stored)
    integers, scales = round_rows(golden["original"], bits)
    np.testing.assert_array_equal(values, integers * scales[:, None])
    assert np.abs(values - golden["original"]).max() <= scales.max()
    assert not np.array_equal(values, LAYOUTS[algorithm][1 - layout](stored)[0])


def test_awq_has_two_rows_in_a_byte_and_a_scale_for_each_group_and_input():
    stored = {
        "weight": np.array([[0xF1, 0x87, 0x20, 0x0E]], np.uint8).view(np.int8),
        "weights_scaling_factor": np.array([[1, 10], [2, 20]], np.float32),
        "prequant_scaling_factor": np.array([1, 1, 1, 0.5], np.float16),
    }
    assert unpack_awq(stored)[0].tolist() == [[1, 7, 0, -10], [-2, -16, 40, 0]]


def test_fp8_may_be_stored_as_int8():
    weight = np.array([[448, -1.125, 2**-9]], ml_dtypes.float8_e4m3fn).view(np.int8)
    values, steps = unpack_fp8({"weight": weight, "weights_scaling_factor": np.float32([2])})
    assert values.tolist() == [[896, -2.25, 2**-8]]
    assert steps.tolist() == [[64, 0.25, 2**-8]]


@pytest.mark.parametrize(
    ("bits", "dtype", "tp_size", "pp_size"), [(8, "float16", 1, 1), (4, "bfloat16", 4, 2)]
)
def test_our_own_is_the_original_to_within_a_step(tmp_path, bits, dtype, tp_size, pp_size):
    quantize_checkpoint(MODEL, tmp_path, bits=bits, dtype=dtype, tp_size=tp_size, pp_size=pp_size)
    model = read_model(MODEL)
    (weights,), source = possible_weights(tmp_path, model), SourceWeights(MODEL, model)
    matrices = list(weights.matrices())
    assert len({matrix.name for matrix in matrices}) == 7 * model.num_layers
    for matrix in matrices:
        original = source.rows(matrix.name, 0, len(matrix.values), "float32")
        assert (np.abs(matrix.values - original) <= 1.1 * matrix.steps).all()
        assert matrix.steps.max() <= 1.01 * np.abs(original).max() / 2 ** (bits - 1)


def test_a_foreign_layout_is_told_from_a_missing_file(tmp_path):
    quantize_checkpoint(MODEL, tmp_path, bits=4, dtype="float16")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["weight_layout"]
    config["quantization"]["quant_algo"] = "W4A16_AWQ"
    (tmp_path / "config.json").write_text(json.dumps(config))
    (weights,) = possible_weights(tmp_path, read_model(MODEL))
    with pytest.raises(UnknownLayout, match="per_channel_scale float16"):
        list(weights.matrices())
    (tmp_path / "rank0.safetensors").unlink()
    with pytest.raises(InputError, match="Give a whole checkpoint"):
        list(weights.matrices())
