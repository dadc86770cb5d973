"""Scores a runtime's own tokens under the original model, each of them once."""

import gc
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from enginesmith.engine.runtime import Request
from enginesmith.errors import StageError
from enginesmith.gate.reference import faults
from enginesmith.gate.reference.layers import LayeredModel, Pass, free_gpu_memory
from enginesmith.gate.reference.loading import load_adapters, load_original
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
_PASS_COST_TOKENS = 80  # reading every weight once takes a CPU as long as this many tokens do
_TOKENS_PER_SWEEP = 16384
_OWN = "own"  # PEFT's name for the adapter of a request; it allows no dots in names

Batch = Sequence[Continuation]
Task = tuple[Batch, Fault, Precision | None]
"""Continuations to score, with a fault built in and with an engine's rounding."""
Weights = Mapping[Continuation, Floats]
"""A factor for the log-probability of each choice."""
Sensitivities = dict[tuple[int, str], Floats]
"""A sum's derivative by the scale of a part's output, at each input position but the first.

A part is a layer's number with `attention`, `query`, `mlp` or the name of an adapted module.
"""


class ReferenceFailure(StageError):
    """The original model did not load or run, so nothing can be judged."""


class ReferenceModel:
    """The original model and adapters. It loads on first use, and remembers every score."""

    def __init__(
        self,
        model_dir: Path,
        adapters: Mapping[str, Path],
        merged: Sequence[Path] = (),
        *,
        weights: Callable[[], Iterable[tuple[str, Tensor]]] | None = None,
        free_bytes: Mapping[int, int] | None = None,
    ) -> None:
        """`weights` yields parameters that replace the stored ones. `free_bytes` is by GPU."""
        self._model_dir, self._adapters = model_dir, adapters
        self._merged = {f"merged{index}": folder for index, folder in enumerate(merged)}
        self._weights, self._free_bytes = weights, free_bytes
        self._loaded: LayeredModel | None = None
        self._adapted: dict[tuple[str | None, bool], dict[int | None, dict[str, Any]]] = {}
        self._scores: dict[Any, dict[Continuation, Score]] = defaultdict(dict)
        self._sensitivities: dict[Any, Sensitivities] = {}

    def release(self) -> None:
        """Free the model's memory, and keep its scores."""
        self._loaded, self._adapted = None, {}
        gc.collect()
        torch.cuda.empty_cache()

    def fits_on_gpus(self) -> bool:
        """Load the model, and tell whether no weight has to cross to a GPU for each sweep."""
        return self._model.is_resident

    def score(self, continuations: Batch, fault: Fault = NO_FAULT) -> list[Score]:
        """Score continuations, with a fault built in if one is given."""
        return self.score_each([(continuations, fault, None)])[0]

    def score_with_rounding(
        self, continuations: Batch, precision: Precision
    ) -> tuple[list[Score], list[Score]]:
        """Score continuations exactly, and against the same rivals with an engine's rounding."""
        tasks = [(continuations, NO_FAULT, None), (continuations, Fault(packed=True), precision)]
        exact, rounded = self.score_each(tasks)
        return exact, rounded

    def score_each(self, tasks: Sequence[Task]) -> list[list[Score]]:
        """Do several tasks in one sweep through the layers."""
        missing: dict[Any, list[Continuation]] = defaultdict(list)
        for continuations, fault, precision in tasks:
            for each in sorted(continuations, key=_length, reverse=True):
                others = missing[each.adapter, fault.felt_by(each.adapter), precision]
                is_covered = any(other.head(len(each)) == each for other in others)
                if not is_covered and self._known(each, fault, precision) is None:
                    others.append(each)
        sweep: list[Task] = []
        for (_, fault, precision), wanted in missing.items():
            for batch in _batches(wanted):
                sweep.append((batch, fault, precision))
                if sum(len(task[0]) * _length(task[0][0]) for task in sweep) > _TOKENS_PER_SWEEP:
                    self._score_sweep(sweep)
                    sweep = []
        if sweep:
            self._score_sweep(sweep)
        return [
            [score for each in continuations if (score := self._known(each, fault, precision))]
            for continuations, fault, precision in tasks
        ]

    def logits(self, continuations: Batch) -> list[Tensor]:
        """Return the logits at every choice of each continuation."""
        with _running():
            passes = [self._pass([each]) for each in continuations]
            return [logits.cpu() for logits in self._model.logits(passes)]

    def sensitivities(self, *sums: Weights) -> list[Sensitivities]:
        """Find how weighted sums of the choices' log-probabilities depend on each part.

        The continuations share one adapter. Sums that are asked for together share the way forward.
        """
        keys = [tuple((each, weights[each].tobytes()) for each in weights) for weights in sums]
        new = {k: each for k, each in zip(keys, sums, strict=True) if k not in self._sensitivities}
        if new:
            self._sensitivities |= zip(new, self._find_sensitivities([*new.values()]), strict=True)
        return [self._sensitivities[key] for key in keys]

    def answers(self, requests: Sequence[Request], most_tokens: int) -> dict[str, list[int]]:
        """Return the reference's own greedy answers, by id, to requests that share an adapter.

        There are none for a model that does not fit on the GPUs: each token would load it again.
        """
        if not self.fits_on_gpus():
            return {}
        with _running():
            outputs = self._model.generate(
                [request.prompt_ids for request in requests],
                partial(self._setup, requests[0].adapter, NO_FAULT, None),
                max_new_tokens=min(most_tokens, max(each.max_new_tokens for each in requests)),
            )
        answers = {}
        for request, ids in zip(requests, outputs, strict=True):
            ends = (at for at, id_ in enumerate(ids) if id_ in request.end_ids)
            answers[request.id] = ids[: min(next(ends, len(ids)), request.max_new_tokens)]
        return answers

    def adapter_shape(self, name: str) -> AdapterShape:
        """Return the modules and layers that an adapter changes."""
        with _running():
            found = [
                (-1 if number is None else number, path.rpartition(".")[2], layer.scaling[_OWN])
                for number, layers in self._adapter_layers(name, False).items()
                for path, layer in layers.items()
                if _OWN in getattr(layer, "lora_A", ())
            ]
        numbers, modules, scalings = zip(*found, strict=True)
        return AdapterShape(tuple(sorted(set(modules))), tuple(sorted(set(numbers))), scalings[0])

    def setting_faults(self) -> list[Fault]:
        """Return a fault for each setting that this model has to lose."""
        return faults.setting_faults(self._model.model.config)

    @property
    def _model(self) -> LayeredModel:
        if self._loaded is None:
            logger.info("Loading the reference")
            with _LOADING, _running():
                adapters = [*self._merged.values(), *self._adapters.values()]
                weights = self._weights() if self._weights else ()
                model = load_original(self._model_dir, weights, adapters)
                free = free_gpu_memory() if self._free_bytes is None else self._free_bytes
                self._loaded = LayeredModel(model, free)
        return self._loaded

    def _adapter_layers(self, name: str | None, unmerged: bool) -> dict[int | None, dict[str, Any]]:
        """Return PEFT's layers for an adapter and the merged ones, by layer number and path."""
        if (name, unmerged) not in self._adapted:
            folders = ({} if unmerged else self._merged) | (
                {_OWN: self._adapters[name]} if name else {}
            )
            found: dict[int | None, dict[str, Any]] = {}
            for path, layer in load_adapters(self._model.model, folders).items():
                number = path.removeprefix(f"{self._model.path}.").partition(".")[0]
                found.setdefault(int(number) if number.isdigit() else None, {})[path] = layer
            self._adapted[name, unmerged] = found
        return self._adapted[name, unmerged]

    def _find_sensitivities(self, sums: Sequence[Weights]) -> list[Sensitivities]:
        batches = _batches(dict.fromkeys(each for weights in sums for each in weights))

        def objectives(index: int, logits: Tensor) -> dict[int, Tensor]:
            batch = batches[index]
            chosen = [id_ for each in batch for id_ in _chosen_ids(each)]
            log_probs = logits[range(len(chosen)), chosen] - logits.logsumexp(dim=1)
            factors = {
                number: np.concatenate([weights.get(each, np.zeros(len(each))) for each in batch])
                for number, weights in enumerate(sums)
                if not weights.keys().isdisjoint(batch)
            }
            return {n: log_probs @ torch.from_numpy(f).to(log_probs) for n, f in factors.items()}

        found: list[dict[tuple[int, str], list[Floats]]] = [defaultdict(list) for _ in sums]
        with _running():
            passes, watched = list(map(self._pass, batches)), partial(faults.parts_of, _OWN)
            for slopes in self._model.sensitivities(passes, objectives, watched):
                rows = slopes.values.cpu().double().numpy()
                found[slopes.objective][slopes.part] += [
                    row[1 : _length(each)]
                    for row, each in zip(rows, batches[slopes.pass_index], strict=True)
                    if each in sums[slopes.objective]
                ]
        return [{part: np.concatenate(rows) for part, rows in each.items()} for each in found]

    def _known(
        self, wanted: Continuation, fault: Fault, rounding: Precision | None
    ) -> Score | None:
        scores = self._scores[fault.felt_by(wanted.adapter), rounding, wanted.head(0)]
        longer = (score for other, score in scores.items() if other.head(len(wanted)) == wanted)
        return next((score.head(len(wanted)) for score in longer), None)

    def _score_sweep(self, tasks: Sequence[Task]) -> None:
        with _running():
            outputs = self._model.logits([self._pass(*task) for task in tasks])
            for (batch, fault, precision), logits in zip(tasks, outputs, strict=True):
                if fault == NO_FAULT and not precision and not logits.isfinite().all():
                    raise ReferenceFailure("its logits are not finite, so its weights are damaged")
                for each, own in zip(batch, logits.split(list(map(len, batch))), strict=True):
                    exact = self._known(each, NO_FAULT, None) if precision else None
                    self._scores[fault, precision, each.head(0)][each] = _score(each, own, exact)

    def _pass(
        self, batch: Batch, fault: Fault = NO_FAULT, precision: Precision | None = None
    ) -> Pass:
        rows = [[*each.prompt_ids, *each.output_ids][: _length(each)] for each in batch]
        places = [
            (row, len(each.prompt_ids) - 1 + choice)
            for row, each in enumerate(batch)
            for choice in range(len(each))
        ]
        setup = partial(self._setup, batch[0].adapter, fault, precision)
        return Pass([row + [0] * (len(rows[0]) - len(row)) for row in rows], places, setup)

    @contextmanager
    def _setup(
        self, adapter: str | None, fault: Fault, precision: Precision | None, number: int | None
    ) -> Iterator[None]:
        """Put the adapters, the fault and the rounding into one layer, or around the layers."""
        layered, model = self._model, self._model.model
        adapted = self._adapter_layers(adapter, fault.unmerged).get(number, {})
        with ExitStack() as undo:
            for path, layer in adapted.items():
                plain = model.get_submodule(path)
                undo.callback(model.set_submodule, path, plain)
                model.set_submodule(path, layer)
                undo.enter_context(layered.widened(layer, skip=plain))
            undo.enter_context(faults.injected(fault, layered, number, adapted, _OWN))
            if precision:
                stored = model.get_input_embeddings().weight.dtype
                exact = stored in (torch.bfloat16, getattr(torch, precision.dtype))
                inexact = not exact or bool(self._merged or self._weights)
                undo.enter_context(Rounding(precision, inexact))
            yield


@contextmanager
def _running() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except ReferenceFailure:
        raise
    except Exception as error:  # transformers, PEFT and torch share no base class
        logger.debug("The reference failed", exc_info=True)
        raise ReferenceFailure(f"{type(error).__name__}: {error}") from error


def _length(continuation: Continuation) -> int:
    """Return the length of the input that scores a continuation."""
    return len(continuation.prompt_ids) + len(continuation) - 1


def _chosen_ids(continuation: Continuation) -> list[int]:
    return [*continuation.output_ids, *continuation.end_ids[:1]]


def _batches(continuations: Iterable[Continuation]) -> list[list[Continuation]]:
    """Cut continuations, longest first, into the batches whose passes and padding cost least."""
    ordered = sorted(continuations, key=_length, reverse=True)
    count = len(ordered)
    cheapest = {count: (0, count)}  # for the rest from a start: its cost, and its first batch's end
    for start in reversed(range(count)):
        width = _length(ordered[start])
        last = min(count, start + max(1, _TOKENS_PER_PASS // width))
        cheapest[start] = min(
            (_PASS_COST_TOKENS + (end - start) * width + cheapest[end][0], end)
            for end in range(start + 1, last + 1)
        )
    batches, start = [], 0
    while start < count:
        end = cheapest[start][1]
        batches.append(ordered[start:end])
        start = end
    return batches


def _score(continuation: Continuation, logits: Tensor, like: Score | None) -> Score:
    """Score each choice against its best rivals, or against the rivals that `like` has."""
    end_ids, log_sums = list(continuation.end_ids), logits.logsumexp(dim=1)
    chosen = torch.tensor(_chosen_ids(continuation), device=logits.device)[:, None]
    own, end_id = logits.gather(1, chosen), None
    if end_ids:
        end_id = end_ids[int(logits[-1, end_ids].argmax())]
        own[-1] = logits[-1, end_id]
        logits[-1, end_ids] = -math.inf
    if like is None:
        rivals = logits.scatter_(1, chosen, -math.inf).topk(RIVALS).indices
    else:
        rivals = torch.from_numpy(like.rivals).to(logits.device)
    leads, log_probs = logits.gather(1, rivals) - own, own[:, 0] - log_sums
    return Score(
        rivals.cpu().numpy(), leads.cpu().double().numpy(), log_probs.cpu().double().numpy(), end_id
    )
