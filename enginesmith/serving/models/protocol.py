"""The layouts of TensorRT-LLM's request tensors. Every array starts with a batch dimension."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]

NO_END_ID = -1
# The words of TensorRT-LLM's two LoRA cache errors.
NOT_CACHED = "not found in cache. Please send LoRA weights with request"
CACHE_FULL = "Cache is full"  # all that its cache's message and its cache manager's share


class RequestError(Exception):
    """The client's mistake."""


def scalar(arrays: Arrays, name: str, default: Any = None) -> Any:
    return arrays[name].item(0) if name in arrays and arrays[name].size else default


def listed(arrays: Arrays, name: str) -> list[Any]:
    """The elements of a batch of one; none where the tensor was not sent."""
    return list(arrays[name][0].tolist()) if name in arrays else []


def int32(value: Any) -> Array:
    return np.array(value, np.int32)


def strings(texts: Sequence[str]) -> Array:
    return np.array([[text.encode() for text in texts]], object)


def split_rows(arrays: Arrays) -> list[Arrays]:
    """A batch of one for each row."""
    count = max((len(array) for array in arrays.values()), default=0)
    return [{name: array[i : i + 1] for name, array in arrays.items()} for i in range(count)]


def padded(rows: Sequence[Sequence[int]], padding: int) -> Array:
    array = np.full((len(rows), max(map(len, rows), default=0)), padding, np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array


def pack_words(rows: Sequence[Sequence[Sequence[int]]]) -> Array:
    """For each row of words: their ids joined, and where each word ends, padded with -1."""
    ids = padded([[id_ for word in words for id_ in word] for words in rows], 0)
    ends = np.full_like(ids, -1)
    for index, words in enumerate(rows):
        ends[index, : len(words)] = np.cumsum([len(word) for word in words])
    return np.stack([ids, ends], axis=1)


def unpack_words(arrays: Arrays, name: str) -> list[list[int]]:
    """The words of a batch of one."""
    if name not in arrays:
        return []
    ids, ends = arrays[name][0].tolist()
    ends = [end for end in ends if end > 0]
    return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]
