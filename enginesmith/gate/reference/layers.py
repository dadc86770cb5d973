"""Runs a transformers model in float32 while its weights stay in their stored dtype.

One layer at a time is widened on the device, and every pass goes through it before the next is.
So a model that does not fit on the GPU crosses the bus once for many passes.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

# The rest of a GPU's free memory is for activations and logits.
_SHARE_FOR_WEIGHTS = 0.65
_HEAD_ELEMENTS_AT_ONCE = 1 << 22

Setup = Callable[[int | None], AbstractContextManager[Any]]
"""Holds while the layer of that number runs, or with None while the parts around them do."""


@dataclass(frozen=True)
class Pass:
    """One batch on its way through the model."""

    rows: list[list[int]]
    """Token ids, padded on the right. That needs no mask, as no real token attends to padding."""
    places: list[tuple[int, int]]
    """The row and column of each position whose logits are wanted."""
    setup: Setup


class Slopes(NamedTuple):
    """The derivative of one objective by the scale of one module's output, in one pass."""

    pass_index: int
    objective: int
    part: tuple[int, str]
    """A layer's number, and the name under which the module is watched."""
    values: Tensor
    """By row and column."""


def free_gpu_memory() -> dict[int, int]:
    """Return the free bytes of each GPU. torch counts GPUs whose driver is too old to use."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in range(count)}


class LayeredModel:
    """Computes on the first GPU. Weights lie on the GPUs as far as they fit, then on the host."""

    def __init__(self, model: Any, free_bytes: Mapping[int, int]) -> None:
        self.model = model
        self.device = torch.device("cuda", min(free_bytes)) if free_bytes else torch.device("cpu")
        count = model.config.get_text_config().num_hidden_layers
        self.path, self.layers = next(
            (path, module)
            for path, module in model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == count
        )
        self._head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        self._head.forward = MethodType(_head_forward, self._head)
        embedding.forward = MethodType(_embedding_forward, embedding)
        large = [embedding, self._head, *self.layers]
        kept = {id(weight) for module in large for weight in module.parameters()}
        for tensor in (*model.parameters(), *model.buffers()):
            if id(tensor) not in kept:
                tensor.data = self._widen(tensor)
        self.is_resident = not free_bytes or self._place(large, free_bytes)

    def logits(self, passes: Sequence[Pass]) -> Iterator[Tensor]:
        """Yield each pass's logits at its places."""
        states, calls = zip(*map(self._begin, passes), strict=True)
        for number in range(len(self.layers)):
            states = self._advance(number, passes, states, calls)
        with self._head_on_device():
            yield from map(self._finish, passes, states)

    def sensitivities(
        self,
        passes: Sequence[Pass],
        objectives: Callable[[int, Tensor], dict[int, Tensor]],
        watched: Callable[[nn.Module], Mapping[str, nn.Module]],
    ) -> Iterator[Slopes]:
        """Find how each of `objectives(pass index, logits)` grows as modules' outputs are scaled.

        Each layer is computed again on the way back, once for all objectives, so only the layers'
        inputs are kept.
        """
        states, calls = zip(*map(self._begin, passes), strict=True)
        inputs = []
        for number in range(len(self.layers)):
            inputs.append([state.cpu() for state in states])
            states = self._advance(number, passes, states, calls)
        back = partial(torch.autograd.grad, retain_graph=True)
        slopes = []
        with self._head_on_device(), torch.enable_grad():
            for index, (each, state) in enumerate(zip(passes, states, strict=True)):
                values = objectives(index, self._finish(each, state.requires_grad_()))
                slopes.append({key: back(values.pop(key), state)[0] for key in list(values)})
        for number, layer in reversed(list(enumerate(self.layers))):
            with self.widened(layer):
                for index, (each, state) in enumerate(zip(passes, inputs.pop(), strict=True)):
                    state, own = state.to(self.device).requires_grad_(), slopes[index]
                    with each.setup(number), _outputs_of(watched(layer)) as outputs:
                        with torch.enable_grad():
                            result = self._call(layer, state, calls[index][number])
                        for key in own:
                            own[key], *found = back(result, [state, *outputs.values()], own[key])
                            for (name, output), slope in zip(outputs.items(), found, strict=True):
                                by_place = (output.detach() * slope).sum(dim=-1)
                                yield Slopes(index, key, (number, name), by_place)

    def generate(self, rows: Sequence[Sequence[int]], setup: Setup, **options: Any) -> list[Any]:
        """Continue some prompts greedily, and return the new token ids."""

        def forward(number: int, state: Tensor, *args: Any, **kwargs: Any) -> Any:
            layer = self.layers[number]
            with self.widened(layer), setup(number):
                return type(layer).forward(layer, state, *args, **kwargs)

        width = max(map(len, rows))
        ids = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows])
        ids = ids.to(self.device)
        with self._layers_replaced(forward), setup(None):
            output = self.model.generate(
                ids.clamp(min=0), attention_mask=(ids >= 0).long(), pad_token_id=0, **options
            )
        return list(output[:, width:].tolist())

    @contextmanager
    def widened(self, module: nn.Module, skip: nn.Module | None = None) -> Iterator[None]:
        """Hold a module's weights in float32 on the device, except those of `skip`."""
        skipped = {id(weight) for weight in skip.parameters()} if skip else set()
        stored = [(each, each.data) for each in module.parameters() if id(each) not in skipped]
        try:
            for weight, data in stored:
                weight.data = self._widen(data)
            yield
        finally:
            for weight, data in stored:
                weight.data = data

    @contextmanager
    def _head_on_device(self) -> Iterator[None]:
        stored = self._head.weight.data
        self._head.weight.data = stored.to(self.device)
        try:
            yield
        finally:
            self._head.weight.data = stored

    def _widen(self, tensor: Tensor) -> Tensor:
        moved = tensor.to(self.device)  # first, so that the narrow form crosses the bus
        return moved.float() if moved.is_floating_point() else moved

    def _place(self, modules: Sequence[nn.Module], free_bytes: Mapping[int, int]) -> bool:
        """Move what fits to the GPUs, and tell whether all did."""
        room = {gpu: _SHARE_FOR_WEIGHTS * size for gpu, size in free_bytes.items()}
        widest = max(4 * sum(each.numel() for each in layer.parameters()) for layer in self.layers)
        room[self.device.index] -= 2 * widest + self._head.weight.nbytes
        for weight in (weight for module in modules for weight in module.parameters()):
            gpu = next((gpu for gpu, left in room.items() if left >= weight.nbytes), None)
            if gpu is not None and not weight.is_cuda:
                weight.data = weight.data.to(gpu)
                room[gpu] -= weight.nbytes
        left = [weight for weight in self.model.parameters() if not weight.is_cuda]
        # Pinned memory crosses the bus several times faster. torch may take twice what it pins.
        if 3 * sum(weight.nbytes for weight in left) < psutil.virtual_memory().available:
            for weight in left:
                weight.data = weight.data.pin_memory()
        return not left and self.model.device == self.device

    def _begin(self, each: Pass) -> tuple[Tensor, list[Any]]:
        """Return the first layer's input, and what else the model hands to each layer."""
        states, calls = [], []

        def note(_: int, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            states.append(state)
            calls.append((args, kwargs))
            if len(calls) == len(self.layers):
                raise _Stop
            return state

        try:
            self._run_around(each, note)
        except _Stop:
            return states[0], calls
        raise RuntimeError("the model does not run each of its layers once")

    def _advance(
        self, number: int, passes: Sequence[Pass], states: Sequence[Tensor], calls: Sequence[Any]
    ) -> tuple[Tensor, ...]:
        results = []
        with self.widened(layer := self.layers[number]):
            for each, state, call in zip(passes, states, calls, strict=True):
                with each.setup(number):
                    results.append(self._call(layer, state, call[number]))
        return tuple(results)

    def _call(self, layer: nn.Module, state: Tensor, call: Any) -> Tensor:
        with _UngroupedAttention() if state.is_cuda else nullcontext():
            return _first(layer(state, *call[0], **call[1]))

    def _finish(self, each: Pass, state: Tensor) -> Tensor:
        """Compute logits only at the places: for a long prompt, all would not fit in memory."""
        rows, columns = map(list, zip(*each.places, strict=True))
        wanted, one_each = state[rows, columns][:, None], Pass([[0]] * len(rows), [], each.setup)
        logits: Tensor = self._run_around(one_each, lambda *_, **__: wanted).logits[:, 0]
        return logits

    def _run_around(self, each: Pass, stand_in: Callable[..., Tensor]) -> Any:
        """Run the model's own code before and after its layers, with a function in their place."""
        with self._layers_replaced(stand_in), each.setup(None):
            ids = torch.tensor(each.rows, device=self.device)
            return self.model(input_ids=ids, use_cache=False)

    @contextmanager
    def _layers_replaced(self, forward: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for number, layer in enumerate(self.layers):
                layer.forward = partial(forward, number)
                undo.callback(delattr, layer, "forward")
            yield


class _Stop(Exception):
    """Ends a run of the model once the inputs of its layers are known."""


class _UngroupedAttention(TorchFunctionMode):
    """Repeats shared heads. CUDA has no float32 kernel for them, and would keep every score."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and kwargs.pop("enable_gqa", False):
            query, key, value, *rest = args
            times = query.shape[1] // key.shape[1]
            args = (query, *(each.repeat_interleave(times, dim=1) for each in (key, value)), *rest)
        return func(*args, **(kwargs or {}))


def _first(output: Any) -> Tensor:
    tensor: Tensor = output[0] if isinstance(output, tuple) else output
    return tensor


@contextmanager
def _outputs_of(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, Tensor]]:
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        outputs[name] = _first(output)

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        yield outputs


def _embedding_forward(embedding: Any, ids: Tensor) -> Any:
    """Run the embedding's own code on a float32 table of only the rows in use."""
    used, places = ids.unique(return_inverse=True)
    rows = embedding.weight[used.to(embedding.weight.device)]
    small = copy.copy(embedding)
    small._parameters, small.padding_idx = {"weight": rows.to(ids.device).float()}, None
    return type(embedding).forward(small, places)


def _head_forward(head: Any, states: Tensor) -> Tensor:
    """Widen the head in pieces, since in float32 it is several times the size of a layer."""

    def project(states: Tensor, piece: Tensor) -> Tensor:
        return functional.linear(states, piece.to(states.device).float())

    run = partial(checkpoint, project, use_reentrant=False) if states.requires_grad else project
    pieces = head.weight.split(_HEAD_ELEMENTS_AT_ONCE // states.shape[-1])
    logits = torch.cat([run(states, piece) for piece in pieces], dim=-1)
    return logits if head.bias is None else logits + head.bias.to(logits)
