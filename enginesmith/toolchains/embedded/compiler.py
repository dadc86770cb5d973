"""Compiles blocks ahead of time. Run as a module with pairs of a JSON signature and a path."""

import json
import sys
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch.export import Dim, ShapesCollection

from enginesmith.toolchains.embedded.blocks import Attention, Mlp, weight_dtype

_OPTIONS = {
    "aot_inductor.compile_wrapper_opt_level": "O0",  # the wrapper only calls the kernels
    "aot_inductor.precompile_headers": False,  # they pay off from the third compile
    "cpp.dynamic_threads": True,  # ranks share the cores of whichever machine runs them
    "emulate_precision_casts": True,  # round, and overflow, where the eager blocks do
    "pattern_matcher": False,
}


class _Examples:
    """Inputs to trace with. A size given as a string is free to change between calls."""

    def __init__(self, signature: dict[str, Any]) -> None:
        self.device = torch.device("cpu" if signature["device"].startswith("cpu") else "cuda")
        self.dtype: torch.dtype = getattr(torch, signature["dtype"])
        self.dynamic = ShapesCollection()
        self._sizes: dict[str, int] = {"tokens": 37, "past": 211, "cache": 248}

    def tensor(self, *sizes: int | str, dtype: torch.dtype | None = None) -> Tensor:
        shape = [
            self._sizes.setdefault(size, 8 * len(self._sizes)) if isinstance(size, str) else size
            for size in sizes
        ]
        tensor = torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)
        self.dynamic[tensor] = {i: Dim.DYNAMIC for i, s in enumerate(sizes) if isinstance(s, str)}
        return tensor

    def projection(self, name: str, outputs: int, inputs: int) -> tuple[Tensor, ...]:
        """A plain tuple, since a package cannot record a named one."""
        dtype = weight_dtype(self.dtype, self.device)
        return (
            self.tensor(outputs, inputs, dtype=dtype),
            self.tensor(name, inputs, dtype=dtype),
            self.tensor(outputs, name, dtype=dtype),
            self.tensor(name, dtype=torch.int64),
        )


def compile_block(signature: dict[str, Any], path: str) -> None:
    example, hidden = _Examples(signature), signature["hidden_size"]
    inputs: list[Tensor | tuple[Tensor, ...]] = [
        example.tensor("tokens", hidden),
        example.tensor("tokens", dtype=torch.int64),
        example.tensor(hidden),
    ]
    block: torch.nn.Module
    if signature["block"] == "attention":
        heads, kv_heads, size = signature["heads"], signature["kv_heads"], signature["head_size"]
        block = Attention(heads, kv_heads, signature["epsilon"], signature["qk_norm"])
        inputs += [
            example.projection("qkv", (heads + 2 * kv_heads) * size, hidden),
            example.tensor((heads + 2 * kv_heads) * size),
            example.tensor(heads + kv_heads, size),
            example.projection("dense", hidden, heads * size),
            example.tensor("tokens", 1, size, dtype=torch.float32),
            example.tensor("tokens", 1, size, dtype=torch.float32),
            example.tensor("past", 2 * kv_heads, size, dtype=torch.float32),
            example.tensor("tokens", "cache", dtype=torch.bool),
        ]
    else:
        block = Mlp(signature["epsilon"])
        inputs += [
            example.projection("gate_up", 2 * signature["intermediate_size"], hidden),
            example.tensor(2 * signature["intermediate_size"]),
            example.projection("down", hidden, signature["intermediate_size"]),
        ]
    with torch.no_grad():
        shapes = example.dynamic.dynamic_shapes(block, tuple(inputs))
        program = torch.export.export(block, tuple(inputs), dynamic_shapes=shapes)
        torch._inductor.aoti_compile_and_package(
            program, package_path=path, inductor_configs=dict(_OPTIONS)
        )


if __name__ == "__main__":
    for text, destination in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        compile_block(json.loads(text), destination)
