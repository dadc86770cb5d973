"""Safetensors, read as float32."""

import json

import numpy as np

_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1"}


def widen(data, dtype):
    array = np.frombuffer(data, _TYPES[dtype])
    if dtype == "BF16":
        return (array.astype("<u4") << 16).view("<f4")
    return array.astype(np.float32)


def load(data):
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    body = data[start:]
    return {
        name: widen(body[slice(*entry["data_offsets"])], entry["dtype"]).reshape(entry["shape"])
        for name, entry in header.items()
    }


def dump(tensors):
    header, body = {}, b""
    for name, array in tensors.items():
        dtype = "I8" if array.dtype == np.int8 else "F32"
        data = array.astype(_TYPES[dtype]).tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body
