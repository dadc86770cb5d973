"""The values that pass between the reference and the judge."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from enginesmith.engine.info import EngineInfo

Floats = NDArray[np.float64]

RIVALS = 8


@dataclass(frozen=True)
class Continuation:
    """The choices that a runtime made after a prompt."""

    adapter: str | None
    prompt_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    end_ids: tuple[int, ...] = ()
    """If it stopped: its last choice was one of these."""

    def __len__(self) -> int:
        return len(self.output_ids) + bool(self.end_ids)

    def head(self, choices: int) -> Self:
        if choices >= len(self):
            return self
        return replace(self, output_ids=self.output_ids[:choices], end_ids=())


@dataclass(frozen=True)
class Score:
    """For each choice, the reference's best other tokens, best first."""

    rivals: NDArray[np.int64]
    leads: Floats
    """A rival's logit minus the chosen token's."""
    end_id: int | None = None
    """If the continuation stopped: the end id that the reference likes best there."""

    @property
    def regrets(self) -> Floats:
        return np.maximum(self.leads[:, 0], 0)

    def head(self, choices: int) -> "Score":
        if choices >= len(self.leads):
            return self
        return Score(self.rivals[:choices], self.leads[:choices])


Slicing = Literal["rank 0", "0.16", "0.16 down_proj", "0.16 attention"]


@dataclass(frozen=True)
class Fault:
    """What to build into the reference. The default is nothing."""

    scale: float = 1.0
    lost_module: str | None = None
    lost_layer: int | None = None
    slicing: Slicing | None = None
    tp_size: int = 1
    rope: Literal["scaling", "base", "scaling and base"] | None = None
    window_lost: bool = False
    unmerged: bool = False
    packed: bool = False
    """Noise rather than a fault: the packed arrays round B x scale to the adapter's own dtype."""

    def without_adapter(self) -> "Fault":
        return Fault(rope=self.rope, window_lost=self.window_lost, unmerged=self.unmerged)


NO_FAULT = Fault()


@dataclass(frozen=True)
class Precision:
    """How coarsely a healthy engine rounds."""

    dtype: str
    quantization: str | None = None

    @classmethod
    def of(cls, engine: EngineInfo) -> Self:
        """GPUs multiply float32 as TF32, which has float16's ten bits."""
        return cls("float16" if engine.dtype == "float32" else engine.dtype, engine.quantization)


@dataclass(frozen=True)
class AdapterShape:
    modules: tuple[str, ...]
    layers: tuple[int, ...]
    scaling: float
    """Alpha over rank, of its first module."""
