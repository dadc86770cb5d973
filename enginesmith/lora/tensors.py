"""An adapter's A and B matrices, checked against its config and its base model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from enginesmith.errors import InputError
from enginesmith.lora.features import MERGE_FIRST
from enginesmith.lora.modules import EMBEDDING, peft_keys
from enginesmith.lora.spec import Target, read_adapter
from enginesmith.model import names
from enginesmith.model.arrays import Array, cast, cast_finite, is_copy, read_rows
from enginesmith.model.names import PEFT_PREFIX, adapter_name, renamed
from enginesmith.model.spec import ModelSpec
from enginesmith.model.stored import StoredTensor
from enginesmith.model.weights import ADAPTER_FILES, FLOAT_DTYPES, check_shapes, read_tensors

_TABLES = (names.EMBEDDING, names.HEAD)
_SAVED_WHOLE = ("embed_tokens", "lm_head", "norm")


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
        """Those rows of the change, in float32."""
        with np.errstate(all="ignore"):
            if self.target.module == EMBEDDING:  # its A has a column for each token
                delta: Array = self._token_rows[start:stop] @ self._scaled_b().T
            else:
                delta = self._scaled_b(start, stop) @ cast(read_rows(self.a), "float32")
        return delta

    @cached_property
    def _token_rows(self) -> Array:
        return cast(read_rows(self.a), "float32").T

    def _scaled_b(self, start: int = 0, stop: int | None = None) -> Array:
        with np.errstate(all="ignore"):
            b = cast(read_rows(self.b, start, stop), "float32")
            return np.multiply(b, np.float32(self.target.scale))


@dataclass(frozen=True)
class AdapterTensors:
    """All that an adapter's weight file holds. The dictionaries go by the base model's names."""

    updates: list[Update]
    replaced: dict[str, StoredTensor]
    """The weights of its modules_to_save."""
    copies: dict[str, StoredTensor]
    """The embeddings and the head, which PEFT often saves although they were not trained."""

    def check_copies(self, base: Mapping[str, StoredTensor]) -> None:
        """Refuse copies that are not the base model's own tensors."""
        for name, copy in self.copies.items():
            if name not in base or not is_copy(copy, base[name]):
                raise InputError(
                    f"The adapter holds its own {name}, which differs from the base model's: it "
                    f"was trained, or comes from another model. {MERGE_FIRST}"
                )


def check_adapter_tensors(folder: Path, model: ModelSpec, *, merged: bool = False) -> None:
    """Refuse an adapter that is damaged or was made for another model. Reads headers only."""
    read_adapter_tensors(folder, model, merged=merged)


def read_adapter_tensors(folder: Path, model: ModelSpec, *, merged: bool = False) -> AdapterTensors:
    """Find each tensor's place in the base model. Reads headers only."""
    spec = read_adapter(folder, model, merged=merged)
    tensors = renamed(read_tensors(folder, ADAPTER_FILES), adapter_name)
    replaced, copies = {}, {}
    for key in [key for key in tensors if "lora_" not in key]:
        name = key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
        if name in _TABLES and tensors[key].shape[:1] not in ((model.vocab_size,), (0,)):
            raise InputError(
                f"The adapter's {name} has shape {list(tensors[key].shape)}, but the model has "
                f"{model.vocab_size:,} tokens, so tokens were added in training. Give the base "
                "model as many with resize_token_embeddings, and load the adapter. Then fold it "
                "in with merge_and_unload(), and build that model with the adapter's tokenizer."
            )
        if any(f"{ending}." in name for ending in spec.modules_to_save):
            replaced[name] = tensors.pop(key)
        elif name in _TABLES and tensors[key].dtype in FLOAT_DTYPES:
            copies[name] = tensors.pop(key)
    for ending in spec.modules_to_save:
        if ending.endswith(_SAVED_WHOLE) and not any(f"{ending}." in name for name in replaced):
            raise InputError(
                f"The adapter's config lists {ending} in modules_to_save, but its weights do not "
                "hold it. Save the adapter again, or remove it from that list."
            )
    expected: dict[str, tuple[int, ...]] = {}
    for target in spec.targets:
        outputs, inputs = target.module.shape(model)
        if target.module == EMBEDDING:
            outputs, inputs = inputs, outputs
        a, b = peft_keys(target.layer, target.module)
        expected |= {a: (target.rank, inputs), b: (outputs, target.rank)}
    check_shapes(tensors, expected, "adapter_config.json and the base model")
    updates = [
        Update(target, *(tensors[key] for key in peft_keys(target.layer, target.module)))
        for target in spec.targets
    ]
    return AdapterTensors(updates, replaced, copies)
