"""The weights that a checkpoint is cut from: every tensor accounted for, adapters merged in."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from enginesmith.checkpoint.layout import EMBEDDING, HEAD, stage_tensors
from enginesmith.errors import InputError
from enginesmith.lora.tensors import Update, read_updates
from enginesmith.model.arrays import Array, cast, cast_finite, read_rows
from enginesmith.model.spec import ModelSpec
from enginesmith.model.stored import StoredTensor
from enginesmith.model.weights import check_shapes, read_tensors

# Old saves hold these tables. transformers ignores them too, and computes them from the config.
_DERIVED = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")


class SourceWeights:
    """Creating it reads headers only."""

    def __init__(self, folder: Path, model: ModelSpec, merge: Sequence[Path] = ()) -> None:
        found = read_tensors(folder)
        self._tensors = {name: t for name, t in found.items() if not name.endswith(_DERIVED)}
        if model.tied_embeddings and (shared := found.get(EMBEDDING) or found.get(HEAD)):
            self._tensors = {EMBEDDING: shared, HEAD: shared} | self._tensors
        expected = {s.name: s.shape for stack in stage_tensors(model).values() for s in stack}
        check_shapes(self._tensors, expected, "the model's config.json")
        self._updates: dict[str, list[Update]] = defaultdict(list)
        for adapter in merge:
            for update in read_updates(adapter, model):
                self._updates[f"{update.target.path}.weight"].append(update)

    def check_tie(self) -> None:
        """Versions of transformers disagree on which to use when tied tensors differ."""
        embedding, head = self._tensors[EMBEDDING], self._tensors[HEAD]
        if embedding != head and not _equal(embedding, head):
            raise InputError(
                f"The model's config.json has tie_word_embeddings = true, but {HEAD} differs "
                f"from {EMBEDDING}. Set it to false if the head was trained; else delete {HEAD}."
            )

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


def _equal(first: StoredTensor, second: StoredTensor, step: int = 256) -> bool:
    for start in range(0, first.shape[0], step):
        stop = min(start + step, first.shape[0])
        one, other = (read_rows(tensor, start, stop) for tensor in (first, second))
        if cast(one, second.dtype).tobytes() != other.tobytes():
            return False
    return True
