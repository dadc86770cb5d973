"""An adapter's A and B matrices, checked against its config and its base model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from enginesmith.errors import InputError
from enginesmith.lora.features import MERGE_FIRST
from enginesmith.lora.modules import peft_keys
from enginesmith.lora.spec import Target, read_adapter
from enginesmith.model.arrays import Array, cast, cast_finite, read_rows
from enginesmith.model.spec import ModelSpec
from enginesmith.model.stored import StoredTensor
from enginesmith.model.weights import ADAPTER_FILES, check_shapes, read_tensors


@dataclass(frozen=True)
class Update:
    """The change to one module's weight: scale * B @ A."""

    target: Target
    a: StoredTensor
    b: StoredTensor

    def packed_row(self, dtype: str) -> Array:
        """A, then B times the scale, both flat."""
        name = f"The adapter's {self.target.path}"
        a = cast_finite(read_rows(self.a), dtype, f"{name}.lora_A")
        # Upstream rounds the product to the adapter's own dtype first, and that changes bits.
        b = cast_finite(self._scaled_b(), self.b.dtype, f"{name}.lora_B, scaled,")
        return np.concatenate([a.ravel(), cast_finite(b, dtype, f"{name}.lora_B, scaled,").ravel()])

    def delta_rows(self, start: int, stop: int) -> Array:
        with np.errstate(all="ignore"):
            delta: Array = self._scaled_b(start, stop) @ cast(read_rows(self.a), "float32")
        return delta

    def _scaled_b(self, start: int = 0, stop: int | None = None) -> Array:
        with np.errstate(all="ignore"):
            b = cast(read_rows(self.b, start, stop), "float32")
            return np.multiply(b, np.float32(self.target.scale))


def check_adapter_tensors(folder: Path, model: ModelSpec) -> None:
    """Refuse an adapter that is damaged or was made for another model. Reads headers only."""
    read_updates(folder, model)


def read_updates(folder: Path, model: ModelSpec) -> list[Update]:
    targets = read_adapter(folder, model).targets
    tensors = read_tensors(folder, ADAPTER_FILES)
    for name in tensors:
        if "embed_tokens" in name or "lm_head" in name:
            raise InputError(
                f"The adapter holds {name!r}, but all requests share the base model's embeddings "
                f"and output head. {MERGE_FIRST} If they were not trained, save the adapter with "
                "save_embedding_layers=False."
            )
    expected: dict[str, tuple[int, ...]] = {}
    for target in targets:
        outputs, inputs = target.module.shape(model)
        a, b = peft_keys(target.layer, target.module)
        expected |= {a: (target.rank, inputs), b: (outputs, target.rank)}
    check_shapes(tensors, expected, "adapter_config.json and the base model")
    return [
        Update(target, *(tensors[key] for key in peft_keys(target.layer, target.module)))
        for target in targets
    ]
