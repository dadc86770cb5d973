"""Scores a runtime's own tokens under the original model, in one pass and once each."""

import gc
import logging
import math
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer

from enginesmith.engine.runtime import Request
from enginesmith.errors import StageError
from enginesmith.gate.reference.faults import DEFAULT_ROPE_BASE, adapted_layers, injected
from enginesmith.gate.reference.loading import (
    MemoryBudget,
    free_memory,
    load_original,
    stored_dtypes,
)
from enginesmith.gate.reference.rounding import Rounding
from enginesmith.gate.reference.scores import (
    NO_FAULT,
    RIVALS,
    AdapterShape,
    Continuation,
    Fault,
    Floats,
    Precision,
    Score,
)

logger = logging.getLogger(__name__)

_LOADING = threading.Lock()  # transformers patches torch for the whole process while it loads
_TOKENS_PER_PASS = 2048
_EXACT_IN = {"float16": {"F16", "BF16"}, "bfloat16": {"BF16"}}


class ReferenceFailure(StageError):
    """The original model did not load or run, so nothing can be judged."""


class ReferenceModel:
    """Loads on first use. `release` frees its memory and keeps its scores."""

    def __init__(
        self,
        model_dir: Path,
        adapters: Mapping[str, Path],
        merged: Sequence[Path],
        offload_dir: Path,
        memory: MemoryBudget | None = None,
    ) -> None:
        self._model_dir, self._offload_dir, self._memory = model_dir, offload_dir, memory
        # PEFT allows no dots in names.
        self._names = {name: f"adapter{index}" for index, name in enumerate(adapters)}
        self._merged = {f"merged{index}": folder for index, folder in enumerate(merged)}
        self._folders = {self._names[name]: adapters[name] for name in adapters} | self._merged
        self._loaded: Any = None
        self._scores: dict[Any, dict[Continuation, Score]] = defaultdict(dict)

    def release(self) -> None:
        self._loaded = None
        gc.collect()
        torch.cuda.empty_cache()
        shutil.rmtree(self._offload_dir, ignore_errors=True)

    def score(self, continuations: Sequence[Continuation], fault: Fault = NO_FAULT) -> list[Score]:
        scores = self._cached(continuations, fault, None)
        if fault == NO_FAULT and not all(np.isfinite(score.leads).all() for score in scores):
            raise ReferenceFailure("its logits are not finite, so its weights are damaged")
        return scores

    def noise(self, continuations: Sequence[Continuation], precision: Precision) -> list[Floats]:
        """At each choice, how far rounding moves the gap between two likely tokens."""
        noisy = self._cached(continuations, Fault(packed=True), precision)
        pairs = zip(self.score(continuations), noisy, strict=True)
        errors = [np.pad(rounded.leads - exact.leads, ((0, 0), (0, 1))) for exact, rounded in pairs]
        return [np.nan_to_num(math.sqrt(2) * error.std(axis=1, ddof=1)) for error in errors]

    def answer(self, request: Request, most_tokens: int) -> tuple[int, ...]:
        """The reference's own greedy answer."""
        with self._running(request.adapter, NO_FAULT) as model:
            ids = _on_first_device(model, [list(request.prompt_ids)])
            output = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(most_tokens, request.max_new_tokens),
                eos_token_id=list(request.end_ids) or None,
                pad_token_id=0,
            )
        return tuple(
            id_ for id_ in output[0, ids.shape[1] :].tolist() if id_ not in request.end_ids
        )

    def adapter_shape(self, name: str) -> AdapterShape:
        found = list(adapted_layers(self._model, self._names[name]))
        layers, modules, adapted = zip(*found, strict=True)
        scaling = adapted[0].scaling[self._names[name]]
        return AdapterShape(tuple(sorted(set(modules))), tuple(sorted(set(layers))), scaling)

    def setting_faults(self) -> list[Fault]:
        """The settings that this model has to lose."""
        rope = getattr(self._model.config, "rope_parameters", None) or {}
        scaled = rope.get("rope_type", "default") != "default"
        own_base = rope.get("rope_theta") not in (None, DEFAULT_ROPE_BASE)
        possible = {
            Fault(rope="scaling"): scaled,
            Fault(rope="scaling and base" if scaled else "base"): own_base,
            Fault(window_lost=True): getattr(self._model.config, "sliding_window", None),
        }
        return [fault for fault, applies in possible.items() if applies]

    @property
    def _model(self) -> Any:
        if self._loaded is None:
            logger.info("Loading the reference")
            memory = self._memory or free_memory()
            with _LOADING, _failures_explained():
                self._loaded = load_original(
                    self._model_dir, self._folders, memory, self._offload_dir
                )
        return self._loaded

    def _cached(
        self, continuations: Sequence[Continuation], fault: Fault, precision: Precision | None
    ) -> list[Score]:
        def felt(adapter: str | None) -> Fault:
            return fault if adapter else fault.without_adapter()

        def known(continuation: Continuation) -> dict[Continuation, Score]:
            return self._scores[felt(continuation.adapter), precision, continuation.head(0)]

        def find(continuation: Continuation) -> Score | None:
            longer = (
                s for other, s in known(continuation).items() if _begins_with(other, continuation)
            )
            return next((score.head(len(continuation)) for score in longer), None)

        wanted: dict[str | None, list[Continuation]] = defaultdict(list)
        for continuation in sorted(continuations, key=_length, reverse=True):
            others = wanted[continuation.adapter]
            if find(continuation) is None and not any(
                _begins_with(each, continuation) for each in others
            ):
                others.append(continuation)
        for adapter, missing in wanted.items():
            for batch in _passes(missing):
                scores = self._score_batch(batch, felt(adapter), precision)
                for continuation, score in zip(batch, scores, strict=True):
                    known(continuation)[continuation] = score
        return [score for score in map(find, continuations) if score is not None]

    def _score_batch(
        self, batch: Sequence[Continuation], fault: Fault, precision: Precision | None
    ) -> list[Score]:
        # Padding on the right needs no mask: no real token attends to it.
        rows = [[*each.prompt_ids, *each.output_ids][: _length(each)] for each in batch]
        rows = [row + [0] * (len(rows[0]) - len(row)) for row in rows]
        places = [
            (row, len(continuation.prompt_ids) - 1 + choice)
            for row, continuation in enumerate(batch)
            for choice in range(len(continuation))
        ]
        exact: Sequence[Score | None] = self.score(batch) if precision else [None] * len(batch)
        with self._running(batch[0].adapter, fault) as model:
            with Rounding(precision, self._is_inexact(precision)) if precision else nullcontext():
                logits = _logits(model, rows, places)
            parts = logits.split([len(continuation) for continuation in batch])
            return [_score(*each) for each in zip(batch, parts, exact, strict=True)]

    def _is_inexact(self, precision: Precision) -> bool:
        stored = stored_dtypes(self._model_dir)
        return bool(self._merged) or not stored or not stored <= _EXACT_IN[precision.dtype]

    @contextmanager
    def _running(self, adapter: str | None, fault: Fault) -> Iterator[Any]:
        model, name = self._model, self._names[adapter] if adapter else None
        active = [*([] if fault.unmerged else self._merged), *([name] if name else [])]
        with _failures_explained(), torch.no_grad():
            for layer in model.modules():
                if isinstance(layer, LoraLayer):
                    layer.set_adapter(active, inference_mode=True)
            with injected(fault, model, name):
                yield model


def _logits(model: Any, rows: list[list[int]], places: list[tuple[int, int]]) -> Any:
    """Only at `places`: for a long prompt, all of them would not fit in memory."""
    row_index, column_index = map(list, zip(*places, strict=True))
    with model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: inputs[0][row_index, column_index][None]
    ):
        return model(input_ids=_on_first_device(model, rows), use_cache=False).logits[0]


def _on_first_device(model: Any, rows: list[list[int]]) -> torch.Tensor:
    return torch.tensor(rows, device="cpu" if model.device.type == "meta" else model.device)


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers, PEFT and torch share no base class
        logger.debug("The reference failed", exc_info=True)
        raise ReferenceFailure(f"{type(error).__name__}: {error}") from error


def _length(continuation: Continuation) -> int:
    """Of the input that scores it."""
    return len(continuation.prompt_ids) + len(continuation) - 1


def _begins_with(longer: Continuation, continuation: Continuation) -> bool:
    return longer.head(len(continuation)) == continuation


def _passes(longest_first: Sequence[Continuation]) -> list[list[Continuation]]:
    """Passages of like length share a pass, so that little of it is padding."""
    batches: list[list[Continuation]] = []
    for continuation in longest_first:
        width = _length(batches[-1][0]) if batches else math.inf
        if (
            _length(continuation) > 0.7 * width
            and (len(batches[-1]) + 1) * width <= _TOKENS_PER_PASS
        ):
            batches[-1].append(continuation)
        else:
            batches.append([continuation])
    return batches


def _score(continuation: Continuation, logits: torch.Tensor, like: Score | None) -> Score:
    """Against the best rivals, or against those of `like`."""
    ids = [*continuation.output_ids, *continuation.end_ids[:1]]
    chosen = torch.tensor(ids, device=logits.device)[:, None]
    own, end_id = logits.gather(1, chosen), None
    if continuation.end_ids:
        end_id = continuation.end_ids[int(logits[-1, list(continuation.end_ids)].argmax())]
        own[-1] = logits[-1, end_id]
        logits[-1, list(continuation.end_ids)] = -math.inf
    if like is None:
        rivals = logits.scatter_(1, chosen, -math.inf).topk(RIVALS).indices
    else:
        rivals = torch.from_numpy(like.rivals).to(logits.device)
    leads = logits.gather(1, rivals) - own
    return Score(rivals.cpu().numpy(), leads.cpu().double().numpy(), end_id)
