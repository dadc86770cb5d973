"""One rank's share of a layer. Weights are inputs, so one compiled pair serves every layer.

The tokens of all requests are packed into one list, and a mask says which cached tokens each
may see. Activations are in the engine's dtype. Weights may be wider: few CPUs multiply 16-bit
floats quickly, so there they are widened once and each product is rounded back.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Projection(NamedTuple):
    """A linear layer and the adapters of a batch, stacked along their rank."""

    weight: Tensor
    lora_a: Tensor
    lora_b: Tensor
    lora_owner: Tensor
    """The adapter that each row of `lora_a` belongs to."""


def weight_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else dtype


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(x.dtype)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply by a large matrix. For a few tokens, a CPU is a third faster with it in front."""
    return (weight @ x.T).T.contiguous() if x.is_cpu else functional.linear(x, weight)


def _project(x: Tensor, projection: Projection, adapter: Tensor) -> Tensor:
    """In the weights' dtype. Each token gets only the adapter that its request named."""
    weight, lora_a, lora_b, lora_owner = projection
    x = x.to(weight.dtype)
    if lora_a.shape[0] == 0:
        return linear(x, weight)
    low = torch.where(adapter[:, None] == lora_owner, functional.linear(x, lora_a), 0)
    return linear(x, weight) + functional.linear(low, lora_b)


@dataclass(eq=False)
class Attention(torch.nn.Module):
    heads: int
    kv_heads: int
    epsilon: float
    qk_norm: bool

    def __post_init__(self) -> None:
        super().__init__()

    def forward(
        self,
        x: Tensor,
        adapter: Tensor,
        norm: Tensor,
        qkv: Projection,
        qkv_bias: Tensor,
        head_norm: Tensor,
        dense: Projection,
        cos: Tensor,
        sin: Tensor,
        past: Tensor,
        visible: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """This rank's term of the output, and the cache: [tokens, keys then values, head]."""
        tokens, size, rotated = x.shape[0], past.shape[2], self.heads + self.kv_heads
        heads = _project(rms_norm(x, norm, self.epsilon), qkv, adapter) + qkv_bias
        qk, v = heads.to(x.dtype).view(tokens, -1, size).split([rotated, self.kv_heads], 1)
        if self.qk_norm:
            qk = rms_norm(qk, head_norm, self.epsilon)
        swapped = qk.unflatten(2, (2, -1)).flip(2).flatten(2)
        heads = torch.cat([(qk * cos + swapped * sin).to(x.dtype), v], 1).float()

        # A masked NaN still spreads through a product, so one request's overflow is kept out of
        # the shared cache and put back into its own token's output.
        finite = heads.isfinite().flatten(1).all(1, keepdim=True)
        q, new = torch.where(finite[..., None], heads, 0).split([self.heads, 2 * self.kv_heads], 1)
        cache = torch.cat([past, new])
        k, v = cache.transpose(0, 1).split(self.kv_heads)

        group = self.heads // self.kv_heads
        q = (q * size**-0.5).transpose(0, 1).reshape(self.kv_heads, group * tokens, size)
        scores = (q @ k.transpose(1, 2)).view(self.heads, tokens, -1)
        weights = torch.where(visible, scores, -torch.inf).softmax(-1)
        mixed = (weights.view(self.kv_heads, group * tokens, -1) @ v).view(self.heads, tokens, size)
        mixed = torch.where(finite, mixed.transpose(0, 1).reshape(tokens, -1), torch.nan)
        return _project(mixed.to(x.dtype), dense, adapter).to(x.dtype), cache


@dataclass(eq=False)
class Mlp(torch.nn.Module):
    epsilon: float

    def __post_init__(self) -> None:
        super().__init__()

    def forward(
        self,
        x: Tensor,
        adapter: Tensor,
        norm: Tensor,
        gate_up: Projection,
        gate_up_bias: Tensor,
        down: Projection,
    ) -> tuple[Tensor]:
        both = _project(rms_norm(x, norm, self.epsilon), gate_up, adapter) + gate_up_bias
        gate, up = both.to(x.dtype).chunk(2, -1)
        return (_project(functional.silu(gate) * up, down, adapter).to(x.dtype),)
