"""Reads the quantized matrices of a GGUF file, which is llama.cpp's checkpoint."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from enginesmith.checkpoint.layout import stage_tensors
from enginesmith.checkpoint.quantized import Matrix, QuantizedWeights
from enginesmith.errors import InputError
from enginesmith.model.names import EMBEDDING, HEAD
from enginesmith.model.spec import ModelSpec

_FLOATS = ("F32", "F16", "BF16")


def gguf_quantization(path: Path) -> str | None:
    """Return the type of most of a file's quantized matrices, such as Q4_K, if it has any."""
    kinds = Counter(t.tensor_type.name for t in _open(path).tensors)
    return next((kind for kind, _ in kinds.most_common() if kind not in _FLOATS), None)


def gguf_weights(path: Path, model: ModelSpec) -> QuantizedWeights:
    """Return a file's quantized matrices, under the names that they have in transformers."""
    return QuantizedWeights(partial(_matrices, path, model), "float16", is_certain=True)


def _matrices(path: Path, model: ModelSpec) -> Iterator[Matrix]:
    reader = _open(path)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.num_layers)
    # For Llama and Mistral, llama.cpp's RoPE turns neighbouring rows, and not a head's two halves.
    is_reordered = reader.fields["general.architecture"].contents() == "llama"
    for source in (source for stack in stage_tensors(model).values() for source in stack):
        if len(source.shape) != 2:
            continue
        tensor = stored.get(names.get_name(source.name, try_suffixes=[".weight"]))
        if tensor is None and source.name == HEAD:
            tensor = stored.get(names.get_name(EMBEDDING, try_suffixes=[".weight"]))
        if tensor is None or tuple(tensor.shape[::-1]) != source.shape:
            raise InputError(
                f"{path} has no {source.name} of shape {list(source.shape)}. Give the GGUF file "
                "of this model, in one piece."
            )
        if tensor.tensor_type.name in _FLOATS:
            continue
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if is_reordered and source.name.endswith(("q_proj.weight", "k_proj.weight")):
            pairs = values.reshape(-1, model.head_size // 2, 2, source.shape[1])
            values = pairs.swapaxes(1, 2).reshape(source.shape)
        # Each block has a step of its own, and none is coarser than one for the whole row.
        weights, size = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        steps = np.abs(values).max(axis=1, keepdims=True) / 2 ** (8 * size // weights - 1)
        yield Matrix(source.name, values, np.broadcast_to(steps, values.shape))


def _open(path: Path) -> Any:
    try:
        return _reader(path, path.stat().st_mtime_ns)
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise InputError(f"Cannot read {path} as a GGUF file: {error}.") from None


@lru_cache(maxsize=2)
def _reader(path: Path, _changed_at: int) -> Any:
    """Reading a vocabulary takes the library seconds."""
    return gguf.GGUFReader(path)
