"""Compares the answers that the gate recorded for two releases."""

from enginesmith.gate.report import Report, Sample
from enginesmith.values import Value


class Divergence(Value):
    """A request that two releases answered differently."""

    id: str
    adapter: str | None
    prompt: str
    token: int
    """The first token that differs, counted from 1."""
    old: str
    new: str
    regret: float
    """How far, in logits, the worse of the two choices is from the original model's own."""


class AnswerComparison(Value):
    """How two releases answered the requests that both were asked."""

    old_runtime: str
    new_runtime: str
    compared: int
    identical: int
    old_max_regret: float
    new_max_regret: float
    different: tuple[Divergence, ...]


def compare_answers(old: Report, new: Report) -> AnswerComparison:
    """Pair the two reports' answers by request, from the same runtime where they share one."""
    old_names, new_names = _runtimes(old), _runtimes(new)
    shared = [name for name in old_names if name in new_names]
    old_name, new_name = (shared or old_names)[0], (shared or new_names)[0]
    before, after = _samples(old, old_name), _samples(new, new_name)
    pairs = [(before[request], after[request]) for request in before if request in after]
    different = [found for pair in pairs if (found := _divergence(*pair))]
    return AnswerComparison(
        old_runtime=old_name,
        new_runtime=new_name,
        compared=len(pairs),
        identical=len(pairs) - len(different),
        old_max_regret=max((max(first.regrets) for first, _ in pairs), default=0),
        new_max_regret=max((max(second.regrets) for _, second in pairs), default=0),
        different=tuple(different),
    )


def _runtimes(report: Report) -> list[str]:
    return [name for name, runtime in report.runtimes.items() if not runtime.advisory]


def _samples(report: Report, runtime: str) -> dict[tuple[str, str | None, str, int], Sample]:
    return {
        (sample.id, sample.adapter, sample.prompt, sample.prompt_tokens): sample
        for check in report.runtimes[runtime].checks.values()
        for sample in check.samples
        if sample.pieces
    }


def _divergence(old: Sample, new: Sample) -> Divergence | None:
    """An answer that stopped has a piece for its end, so a shorter one was only given less room."""
    pieces = enumerate(zip(old.pieces, new.pieces, strict=False))
    if (at := next((at for at, (first, second) in pieces if first != second), None)) is None:
        return None
    return Divergence(
        **old.model_dump(include={"id", "adapter", "prompt"}),
        token=at + 1,
        old="".join(old.pieces),
        new="".join(new.pieces),
        regret=max(old.regrets[at], new.regrets[at]),
    )
