"""Rotary position embeddings, from the checkpoint's config."""

import math

import torch
from torch import Tensor

from enginesmith.model.attention import rope_type
from enginesmith.toolchains.embedded.config import Shape


def inverse_frequencies(shape: Shape) -> Tensor:
    """The angle by which each pair of a head turns from one position to the next."""
    exponents = torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size
    plain: Tensor = 1.0 / shape.rope_base**exponents
    scaling = shape.rope_scaling
    if rope_type(scaling) in ("default", "dynamic"):  # dynamic differs only beyond the context
        return plain
    stretched: Tensor = plain / scaling["factor"]
    if rope_type(scaling) == "linear":
        return stretched
    if rope_type(scaling) == "yarn":
        return torch.lerp(plain, stretched, _yarn_ramp(shape))
    # llama3 keeps what turns often within the original context and stretches what does not.
    turns = plain * scaling["original_max_position_embeddings"] / (2 * math.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(stretched, plain, ((turns - low) / (high - low)).clamp(0, 1))


def _yarn_ramp(shape: Shape) -> Tensor:
    """How far each pair is stretched: not at all if it turns often within the original context."""
    scaling, pairs = shape.rope_scaling, shape.head_size // 2

    def pair_that_turns(times: float) -> float:
        length = scaling["original_max_position_embeddings"]
        return pairs * math.log(length / (2 * math.pi * times), shape.rope_base)

    first = pair_that_turns(scaling.get("beta_fast", 32))
    last = pair_that_turns(scaling.get("beta_slow", 1))
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, shape.head_size - 1)
    return ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)


def amplitude(shape: Shape) -> float:
    """What YaRN multiplies queries and keys by, to keep attention as sharp; otherwise 1."""
    scaling = shape.rope_scaling
    if rope_type(scaling) != "yarn":
        return 1.0
    gain = 0.1 * math.log(scaling["factor"])
    usual = (1 + gain * scaling.get("mscale", 1)) / (1 + gain * scaling.get("mscale_all_dim", 0))
    return float(scaling.get("attention_factor", usual))


def rotation(positions: Tensor, frequencies: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    """What multiplies a head, and what multiplies it with its halves swapped."""
    angles = positions[:, None, None] * frequencies
    cos, sin = gain * angles.cos(), gain * angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
