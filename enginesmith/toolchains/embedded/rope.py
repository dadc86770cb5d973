"""Rotary position embeddings, from the checkpoint's config."""

import math

import torch
from torch import Tensor

from enginesmith.toolchains.embedded.config import Shape, rope_type


def inverse_frequencies(shape: Shape) -> Tensor:
    exponents = torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size
    plain: Tensor = 1.0 / shape.rope_base**exponents
    scaling = shape.rope_scaling
    if rope_type(scaling) in ("default", "dynamic"):  # dynamic differs only beyond the context
        return plain
    stretched: Tensor = plain / scaling["factor"]
    if rope_type(scaling) == "linear":
        return stretched
    # llama3 keeps what turns often within the original context and stretches what does not.
    turns = plain * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(stretched, plain, ((turns - low) / (high - low)).clamp(0, 1))


def rotation(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """What multiplies a head, and what multiplies it with its halves swapped."""
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
