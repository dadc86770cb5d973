"""Between Triton's tensors and NumPy, and the few habits that every model shares."""

import ctypes
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from .protocol import Array, Arrays, RequestError

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# An error loses its code between two models, so its text says whose mistake it is.
_INVALID = "Invalid request: "

_LINGER_SECONDS = 5
_lingering: deque[tuple[float, object]] = deque()
_lingering_lock = threading.Lock()

# NumPy has no bfloat16, so its bits travel as uint16, a type that no tensor here really has.
# Triton exchanges BF16 only through DLPack, whose tensor struct has a type code at a fixed offset.
_TYPE_CODE_OFFSET, _DL_UINT, _DL_BFLOAT = 20, 1, 4
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_set_destructor = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetDestructor", ctypes.pythonapi)
)


def _retyped(capsule: Any, code: int) -> Any:
    address = _capsule_pointer(capsule, b"dltensor") + _TYPE_CODE_OFFSET
    ctypes.c_uint8.from_address(address).value = code
    return capsule


class _Bits:
    """Offers a BF16 tensor to NumPy as uint16."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return _retyped(self._tensor.to_dlpack(), _DL_UINT)


def read_tensors(tensors: Iterable[Any]) -> Arrays:
    """Copies, because Triton frees a tensor's memory with its request or response."""
    return {tensor.name(): np.array(_view(tensor)) for tensor in tensors}


def _view(tensor: Any) -> Any:
    try:
        return tensor.as_numpy()
    except pb_utils.TritonModelException:  # Triton does not tell a tensor's type any other way
        return np.from_dlpack(_Bits(tensor))


def _tensor(name: str, array: Array) -> Any:
    if array.dtype == np.uint16:
        capsule = _retyped(array.__dlpack__(), _DL_BFLOAT)
        # Triton frees the memory, and marks the capsule in a way that NumPy's destructor chokes on.
        _set_destructor(capsule, None)
        return pb_utils.Tensor.from_dlpack(name, capsule)
    return pb_utils.Tensor(name, array)


def _outlive_triton(holder: object) -> None:
    """Before 24.12, Triton frees a tensor's arrays without the GIL if it is their last owner."""
    now = time.monotonic()
    with _lingering_lock:
        _lingering.append((now + _LINGER_SECONDS, holder))
        while _lingering[0][0] < now:
            _lingering.popleft()


def release_tensors() -> None:
    """For `finalize`: their shared memory is gone by the time that Python exits."""
    with _lingering_lock:
        _lingering.clear()


def response(outputs: Arrays) -> Any:
    tensors = [_tensor(name, array) for name, array in outputs.items()]
    _outlive_triton(tensors)  # sending drops those that the client did not ask for
    return pb_utils.InferenceResponse(tensors)


def error_response(error: Exception) -> Any:
    if isinstance(error, RequestError):
        failure = pb_utils.TritonError(f"{_INVALID}{error}", pb_utils.TritonError.INVALID_ARG)
    else:
        failure = pb_utils.TritonError(str(error) if type(error) is RuntimeError else repr(error))
    return pb_utils.InferenceResponse(error=failure)


def answer_each(requests: Sequence[Any], answer: Callable[[Arrays], Arrays]) -> list[Any]:
    """One bad request must not fail those that were batched with it."""
    responses = []
    for request in requests:
        try:
            responses.append(response(answer(read_tensors(request.inputs()))))
        except Exception as error:
            responses.append(error_response(error))
    return responses


def call(model: str, inputs: Arrays, outputs: list[str], request_id: str = "") -> Iterator[Arrays]:
    """Another model's responses, as they arrive."""
    tensors = [_tensor(name, array) for name, array in inputs.items()]
    request = pb_utils.InferenceRequest(
        model_name=model, inputs=tensors, requested_output_names=outputs, request_id=request_id
    )
    replies = request.exec(decoupled=True)
    try:
        for reply in replies:
            if reply.has_error():
                message = reply.error().message()
                if message.startswith(_INVALID):
                    raise RequestError(message.removeprefix(_INVALID))
                raise RuntimeError(message)
            if arrays := read_tensors(reply.output_tensors()):
                yield arrays
    finally:
        _outlive_triton(replies)  # one of Triton's threads lets go of them a moment later


class ModelConfig:
    """A model's config.pbtxt, as `initialize` receives it."""

    def __init__(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._folder = args["model_repository"]
        self._parameters = {key: v["string_value"] for key, v in config["parameters"].items()}
        self.max_batch_size: int = config["max_batch_size"]
        self.outputs: list[str] = [output["name"] for output in config["output"]]
        self.decoupled: bool = pb_utils.using_decoupled_model_transaction_policy(config)

    def __contains__(self, key: str) -> bool:
        return key in self._parameters

    def text(self, key: str) -> str:
        return str(self._parameters[key])

    def value(self, key: str) -> Any:
        """A parameter that is a JSON number, boolean, list or object. There are no defaults."""
        try:
            return json.loads(self._parameters[key])
        except (KeyError, ValueError):
            raise ValueError(f"config.pbtxt needs a JSON value for the parameter {key}.") from None

    def path(self, key: str) -> Path:
        """Relative paths start at the model's folder."""
        # Triton's interpreter may take file names to be ASCII; they are UTF-8 whatever it thinks.
        return Path(os.fsdecode(os.path.join(self._folder, self.text(key)).encode()))  # noqa: PTH118
