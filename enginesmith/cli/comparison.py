"""The answers and the speed of two releases, for `enginesmith show OLD NEW`."""

import json
from collections.abc import Iterator
from typing import Any

from enginesmith.bench import BenchResult, compare
from enginesmith.gate.comparison import compare_answers
from enginesmith.gate.report import Report
from enginesmith.registry import Manifest
from enginesmith.store.backend import Backend
from enginesmith.store.transfer import check_stored

Json = dict[str, Any]

_REPORT_FILE = "report.json"
_DIFFERENCES_SHOWN = 5
# What two measurements must share to be compared, and how to make them share it.
_CONDITIONS = {
    "gpu": "on different GPUs",
    "dataset": "on different requests. Give both recipes the same limits and `benchmark`",
    "tool": "with different tools. Set `benchmark: {runtime: openai}` in both recipes",
}


def compare_behaviour(backend: Backend, old: Manifest, new: Manifest) -> Json:
    """Return `answers` and `speed`. Each is None where a release has no record of it."""
    first, second = _report(backend, old), _report(backend, new)
    answers = compare_answers(first, second).model_dump() if first and second else None
    return {"answers": answers, "speed": _speed(old.benchmark, new.benchmark)}


def behaviour_text(compared: Json) -> Iterator[str]:
    """Yield the sections of the text for what `compare_behaviour` returned."""
    for title, lines in (("answers", _answers_text), ("speed", _speed_text)):
        yield from ("", title, *(f"  {line}" for line in lines(compared[title])))


def _report(backend: Backend, manifest: Manifest) -> Report | None:
    if _REPORT_FILE not in (files := manifest.files()):
        return None
    key, digest = files[_REPORT_FILE]
    check_stored(backend, key, digest)
    blob = backend.read(key)
    return Report.model_validate_json(blob.data) if blob else None


def _speed(old: Json | None, new: Json | None) -> Json | None:
    if not (old and new):
        return None
    if old.get("levels") or new.get("levels"):
        return compare.comparison(BenchResult.model_validate(old), BenchResult.model_validate(new))
    differing = [name for name in _CONDITIONS if old.get(name) != new.get(name)]
    before, after = _figures(old), _figures(new)
    figures = {
        name: {"old": was, "new": after[name], "change_percent": 100 * (after[name] / was - 1)}
        for name, was in before.items()
        if was and name in after
    }
    return {"differing_conditions": differing, "figures": figures}


def _figures(result: Json) -> dict[str, float]:
    rates = {name: value for name, value in result.items() if name.endswith("_per_second")}
    return rates | {f"latency_ms.{name}": ms for name, ms in result.get("latency_ms", {}).items()}


def _answers_text(answers: Json | None) -> Iterator[str]:
    if not (answers and answers["compared"]):
        yield "not compared: the gate has no request on record for both"
        return
    yield (
        f"{answers['identical']} of {answers['compared']} are identical "
        f"({answers['old_runtime']} runtime -> {answers['new_runtime']} runtime)"
    )
    yield (
        "largest regret against the original model, in logits: "
        f"{answers['old_max_regret']:g} -> {answers['new_max_regret']:g}"
    )
    for each in answers["different"][:_DIFFERENCES_SHOWN]:
        yield f"{each['id']} differs from token {each['token']}, by a regret of {each['regret']:g}"
        for side in ("prompt", "old", "new"):
            yield f"  {side:<8}{json.dumps(each[side], ensure_ascii=False)}"
    if (more := len(answers["different"]) - _DIFFERENCES_SHOWN) > 0:
        yield f"and {more} more, which --json lists"


def _speed_text(speed: Json | None) -> Iterator[str]:
    if speed is None:
        yield "not compared: that takes a `benchmark` section in both recipes"
        return
    if "changes" in speed:
        yield from compare.comparison_text(speed)
        return
    for name, figure in speed["figures"].items():
        change = f"{figure['change_percent']:+.1f}%"
        yield f"{name:<21}{figure['old']:>10,.1f} -> {figure['new']:<10,.1f} {change}"
    yield "Each was one run, so the noise is unknown. benchmark.concurrency measures in rounds."
    for name in speed["differing_conditions"]:
        yield f"These figures were measured {_CONDITIONS[name]}."
