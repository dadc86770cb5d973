"""The little of torch that the scripts use."""

from contextlib import nullcontext
from types import SimpleNamespace

import standin

int32 = "int32"
no_grad = nullcontext
version = SimpleNamespace(cuda="12.6" if standin.IS_OLD else "13.1")


class Tensor:
    def __init__(self, data, dtype):
        self._data, self.dtype = data, dtype

    def __getitem__(self, index):
        return Tensor(self._data[index], self.dtype)

    def tolist(self):
        return self._data


def tensor(data, *, dtype="int64"):
    return Tensor(data, dtype)


def _properties(index):
    name, gib, sm = standin.gpus()[index]
    return SimpleNamespace(name=name, total_memory=gib << 30, major=sm // 10, minor=sm % 10)


cuda = SimpleNamespace(device_count=lambda: len(standin.gpus()), get_device_properties=_properties)
