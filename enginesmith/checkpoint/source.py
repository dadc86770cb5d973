"""The weights that a checkpoint is cut from: every tensor accounted for, adapters merged in."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from enginesmith.checkpoint.layout import stage_tensors
from enginesmith.errors import InputError
from enginesmith.lora.tensors import Update, read_adapter_tensors
from enginesmith.model.arrays import Array, cast, cast_finite, is_copy, read_rows
from enginesmith.model.names import EMBEDDING, HEAD
from enginesmith.model.spec import ModelSpec
from enginesmith.model.stored import StoredTensor
from enginesmith.model.weights import check_shapes, read_model_tensors


class SourceWeights:
    """A model's tensors with the changes of the adapters in `merge`. Creating it reads headers."""

    def __init__(self, folder: Path, model: ModelSpec, merge: Sequence[Path] = ()) -> None:
        self._model = model
        self._original = read_model_tensors(folder, model.tied_embeddings)
        expected = {s.name: s.shape for stack in stage_tensors(model).values() for s in stack}
        check_shapes(self._original, expected, "the model's config.json")
        self._adapters = [read_adapter_tensors(each, model, merged=True) for each in merge]
        self._updates: dict[str, list[Update]] = defaultdict(list)
        replaced: dict[str, StoredTensor] = {}
        for adapter in self._adapters:
            for update in adapter.updates:
                self._updates[f"{update.target.path}.weight"].append(update)
            if twice := sorted(replaced.keys() & adapter.replaced.keys()):
                raise InputError(
                    f"Two adapters each replace {twice[0]} (modules_to_save). Merge only one."
                )
            replaced |= adapter.replaced
        known = {name: expected[name] for name in replaced if name in expected}
        if replaced:
            check_shapes(replaced, known, "the model that the adapter's modules_to_save go into")
        self._tensors = self._original | replaced
        self.changes_embeddings = bool({EMBEDDING, HEAD} & {*self._updates, *replaced})
        """Whether merging changes the embeddings or the head, which may then differ."""

    def check_copies(self) -> None:
        """Refuse tensors that are stored twice with different values. Reads those tensors."""
        embedding, head = self._original[EMBEDDING], self._original[HEAD]
        # Versions of transformers disagree on which to use when tied tensors differ.
        if self._model.tied_embeddings and embedding != head and not is_copy(head, embedding):
            raise InputError(
                f"The model's config.json has tie_word_embeddings = true, but {HEAD} differs "
                f"from {EMBEDDING}. Set it to false if the head was trained; else delete {HEAD}."
            )
        for adapter in self._adapters:
            adapter.check_copies(self._original)

    def rows(self, name: str, start: int, stop: int, dtype: str) -> Array:
        """Whole rows in `dtype`; those past the end are zero."""
        tensor = self._tensors[name]
        end = min(stop, tensor.shape[0])
        if start >= end:
            return cast(np.zeros((stop - start, *tensor.shape[1:]), np.float32), dtype)
        values = read_rows(tensor, start, end)
        label = f"{name} in {tensor.path.name}"
        for update in self._updates.get(name, ()):
            values = cast(values, "float32") + update.delta_rows(start, end)
            label = f"{name}, with the adapter merged in,"
        values = cast_finite(values, dtype, label)
        return values if end == stop else np.pad(values, ((0, stop - end), (0, 0)))
