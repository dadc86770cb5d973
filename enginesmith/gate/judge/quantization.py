"""Asks whether a quantized checkpoint is a fair copy of the original, and what it costs in quality.

Whether the engine computes what that checkpoint says is the other checks' question. For them, the
checkpoint is unpacked into the reference.
"""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from enginesmith.checkpoint.gguf_file import gguf_weights
from enginesmith.checkpoint.quantized import (
    Matrix,
    QuantizedWeights,
    UnknownLayout,
    possible_weights,
    read_checkpoint_config,
)
from enginesmith.checkpoint.source import SourceWeights
from enginesmith.gate import suite
from enginesmith.gate.diagnosis.causes import finding
from enginesmith.gate.job import GateJob
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Continuation, Precision
from enginesmith.gate.report import Check, Finding, GroupResult, QualityLoss, Quantization
from enginesmith.gate.suite import Group
from enginesmith.model.config import read_model

logger = logging.getLogger(__name__)

MATRIX_LIMIT = 0.35
"""A matrix's root mean square error, in steps. Rounding to the nearest step gives 0.29."""
ROW_LIMIT = 0.6
"""That of any one row. No rounding gives more than 0.5, but the largest value may be clipped."""

_TRIED_FIRST = 14  # two layers' matrices, to tell one layout from another
_UNBOUNDED = 1e9  # JSON has no infinity
_PLACE = re.compile(r"layers\.(\d+)\.(self_attn|mlp)\.")


@dataclass(frozen=True)
class MatrixError:
    """How far one unpacked matrix is from the original's, in steps of its own format."""

    name: str
    overall: float
    worst_row: float

    @property
    def is_fair(self) -> bool:
        return self.overall <= MATRIX_LIMIT and self.worst_row <= ROW_LIMIT


class QuantizedEngine:
    """An engine's checkpoint, unpacked if that can be done with confidence."""

    def __init__(self, job: GateJob) -> None:
        self._job, self._rounded = job, Precision.of(job.bundle.engine)
        self._weights: QuantizedWeights | None = None
        self._errors: list[MatrixError] = []
        self._obstacle = self._unpack() if self._rounded.quantization else None
        self._result: GroupResult | None = None

    @property
    def precision(self) -> Precision:
        """The rounding that is left between the engine and its reference."""
        return self._rounded.unpacked() if self._weights else self._rounded

    def reference(self) -> ReferenceModel:
        """Return the model that the engine must answer like."""
        job, weights = self._job, self._weights
        replaced = (lambda: tensors_of(weights)) if weights else None
        return ReferenceModel(job.model_dir, job.adapters, job.merged, weights=replaced)

    def judge(self, group: Group, reference: ReferenceModel) -> GroupResult:
        """Compare the checkpoint with the original: its matrices, then its predictions."""
        self._result = self._result or self._judge(group, reference)
        return self._result

    def _unpack(self) -> str | None:
        """Choose the layout, and compare every matrix. Return why that cannot be done, if so."""
        job, engine = self._job, self._job.bundle.engine
        holds_it = engine.toolchain == "torch" and any(job.bundle.engine_dir.glob("rank0.*"))
        if job.checkpoint is None and not holds_it:
            return "no checkpoint was given with --checkpoint"
        if job.merged:
            return "adapters were merged into it"
        model = read_model(job.model_dir)
        if model.family is None:
            return f"enginesmith does not know where {model.architecture} keeps its weights"
        path: Path = job.checkpoint() if job.checkpoint else job.bundle.engine_dir
        if path.is_dir() and _algorithm(path) != self._rounded.quantization:
            return f"the one that was given is {_algorithm(path) or 'not quantized'}"
        logger.info("Comparing the quantized checkpoint with the original")
        source = SourceWeights(job.model_dir, model)
        layouts = [gguf_weights(path, model)] if path.is_file() else possible_weights(path, model)
        obstacle = f"enginesmith cannot unpack it as {self._rounded.quantization}"
        for weights in layouts:
            errors = (compare(matrix, source) for matrix in weights.matrices())
            try:
                found = list(islice(errors, _TRIED_FIRST))
                found += errors if weights.is_certain or _mostly_fair(found) else ()
            except UnknownLayout as error:
                obstacle = f"its layout is unknown ({error})"
                continue
            if weights.is_certain or _mostly_fair(found):
                self._weights, self._errors = weights, found
                return None
            obstacle = "in no known layout are most of its matrices like the original's"
        return obstacle

    def _judge(self, group: Group, reference: ReferenceModel) -> GroupResult:
        name, limit = str(self._rounded.quantization), self._job.settings.max_kl_divergence
        if self._weights is None:
            outcome = Quantization(format=name, obstacle=self._obstacle)
            detail = f"not unpacked: {self._obstacle}"
            # A limit that cannot be measured must not pass for one that was kept.
            checks = (
                Check(name=suite.CHECKPOINT, status="skipped", detail=detail),
                Check(
                    name=suite.QUALITY, status="not_shown" if limit else "skipped", detail=detail
                ),
            )
            summary = "The loss in quality has a limit, but could not be measured."
            found = finding("quality_not_measured", summary, f"The checkpoint was {detail}.")
            found_if_asked = found if limit else None
            return GroupResult(
                name=group.name, checks=checks, finding=found_if_asked, quantization=outcome
            )
        loss = self._quality_loss(group, reference)
        unfair = [each for each in self._errors if not each.is_fair]
        too_lossy = limit is not None and not loss.kl_divergence <= limit
        words = loss.describe() + (f" (limit on KL {limit:g})" if limit else "")
        count = len(self._errors)
        checks = (
            Check(
                name=suite.CHECKPOINT,
                status="wrong" if unfair else "passed",
                detail=f"{count - len(unfair)} of {count} matrices are the original's, rounded",
            ),
            Check(name=suite.QUALITY, status="wrong" if too_lossy else "passed", detail=words),
        )
        lossy = finding("quality_loss", f"Quantizing to {name} loses too much.", f"It has {words}.")
        return GroupResult(
            name=group.name,
            checks=checks,
            finding=_unfair_finding(unfair, count) if unfair else lossy if too_lossy else None,
            quantization=Quantization(format=name, loss=loss),
        )

    def _quality_loss(self, group: Group, reference: ReferenceModel) -> QualityLoss:
        texts = [Continuation(None, ids[:1], ids[1:]) for ids in group.texts]
        quantized = reference.logits(texts)
        reference.release()  # the two models are never in memory together
        original = ReferenceModel(self._job.model_dir, {})
        expected = original.logits(texts)
        original.release()
        divergence, same = 0.0, 0
        for wanted, found in zip(expected, quantized, strict=True):
            p, q = wanted.log_softmax(dim=1), found.log_softmax(dim=1)
            divergence += float((p.exp() * (p - q)).sum())
            same += int((wanted.argmax(dim=1) == found.argmax(dim=1)).sum())
        count = sum(map(len, texts))
        kl = max(0, divergence / count) if math.isfinite(divergence) else _UNBOUNDED
        return QualityLoss(kl_divergence=kl, top1_agreement=same / count, tokens=count)


def tensors_of(weights: QuantizedWeights) -> Iterator[tuple[str, Tensor]]:
    """Yield a checkpoint's matrices as the reference takes them."""
    for matrix in weights.matrices():
        values = torch.from_numpy(np.ascontiguousarray(matrix.values))
        yield matrix.name, values.to(getattr(torch, weights.dtype))


def compare(matrix: Matrix, source: SourceWeights) -> MatrixError:
    """Measure an unpacked matrix against the original's."""
    original = source.rows(matrix.name, 0, len(matrix.values), "float32")
    # A row of almost nothing may have lost its scale to underflow, and that is no fault.
    least_step = max(1e-3 * math.sqrt(np.mean(original**2)), 1e-30)
    with np.errstate(all="ignore"):
        errors = (matrix.values - original) / np.maximum(np.abs(matrix.steps), least_step)
        rows = np.nan_to_num(np.mean(errors**2, axis=1, dtype=np.float64), nan=math.inf)
        return MatrixError(matrix.name, math.sqrt(rows.mean()), math.sqrt(rows.max()))


def _algorithm(checkpoint: Path) -> object:
    return (read_checkpoint_config(checkpoint).get("quantization") or {}).get("quant_algo")


def _mostly_fair(errors: list[MatrixError]) -> bool:
    return 2 * sum(each.is_fair for each in errors) >= len(errors) > 0


def _unfair_finding(unfair: list[MatrixError], count: int) -> Finding:
    worst = max(unfair, key=lambda each: each.overall)
    found = finding(
        "checkpoint_differs",
        f"The checkpoint is not the original rounded, in {len(unfair)} of {count} matrices.",
        f"{worst.name} is off by {worst.overall:.3g} steps (limit {MATRIX_LIMIT}), and its worst "
        f"row by {worst.worst_row:.3g} (limit {ROW_LIMIT}).",
    )
    places = {match and match.groups() for each in unfair for match in [_PLACE.search(each.name)]}
    if len(places) > 1 or (place := places.pop()) is None:
        return found
    block = "mlp" if place[1] == "mlp" else "attention"
    return found.model_copy(update={"layer": int(place[0]), "block": block})
