"""Judges real runs of SmolLM2-135M-Instruct, healthy and faulty, and prints the gate's record."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.gate.recorder import Setup, record, set_up
from benchmarks.gate.runs import ENGINES, FAULTY, HEALTHY, HELD_OUT, Run
from benchmarks.measure import hardware
from enginesmith.engine.runtime import Recording
from enginesmith.gate.diagnosis.search import EngineUnderTest
from enginesmith.gate.judge.checks import judge_group
from enginesmith.gate.judge.protocol import Vocabulary, continuation_of
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.reference.scores import Precision
from enginesmith.gate.report import Measurement
from tests.support.environment import SAFE_ENVIRONMENT


@dataclass(frozen=True)
class Outcome:
    run: str
    expected: str | None
    blocked: bool
    cause: str | None
    diagnosis: str | None
    named: bool
    text_differs: bool
    outside_top_5: bool
    measurement: Measurement | None


def judge(setup: Setup, run: Run, reference: ReferenceModel) -> Outcome:
    group = setup.group(run)
    recording = Recording.model_validate_json(setup.recording_path(run).read_bytes())
    vocabulary = Vocabulary(setup.tokens, setup.vocab_size)
    precision = Precision(run.engine.dtype)
    engine = EngineUnderTest(vocabulary, precision, run.engine.tp_size, tuple(setup.adapters))
    result = judge_group(group, recording, reference, engine)

    # An answer is the reference's greedy text exactly when no token has any regret. Both simpler
    # checks also get every run that left a request without an answer.
    answers = {answer.id: answer for answer in recording.answers}
    continuations = [
        continuation_of(request, answers[request.id], vocabulary) if request.id in answers else None
        for request in group.requests
    ]
    scores = reference.score([continuation for continuation in continuations if continuation])
    unanswered = len(scores) < len(continuations)
    overran = any(set(answers[r.id].output_ids) & set(r.end_ids) for r in group.requests if answers)
    found = result.finding
    return Outcome(
        run=run.label,
        expected=run.cause,
        blocked=result.verdict != "passed",
        cause=found and found.cause,
        diagnosis=found and f"{found.summary} {found.evidence}",
        named=bool(found and found.cause == run.cause and run.naming in found.summary),
        text_differs=unanswered or overran or any(score.regrets.any() for score in scores),
        outside_top_5=unanswered or any((score.leads[:, 4] > 0).any() for score in scores),
        measurement=result.measurement,
    )


def tables(outcomes: list[Outcome]) -> str:
    faulty = [each for each in outcomes if each.expected]
    healthy = [each for each in outcomes if not each.expected]
    listed = [each for each in faulty if each.expected != "unexplained"]
    unlisted = [each for each in faulty if each.expected == "unexplained"]
    checks = ("blocked", "text_differs", "outside_top_5")

    def share(among: list[Outcome], field: str) -> str:
        return f"{sum(getattr(each, field) for each in among)} of {len(among)}"

    def row(each: Outcome) -> list[str]:
        found, said = each.measurement, each.cause or "passed"
        regrets = [
            f"{found.max_regret:.3g} / {found.token_limit:.2g}" if found else "",
            f"{found.mean_regret:.2g} / {found.mean_limit:.2g}" if found else "",
        ]
        right = each.named if each.expected else not each.blocked
        others = ["blocks" if getattr(each, field) else "passes" for field in checks[1:]]
        return [each.run, *regrets, said if right else f"**{said}** (miss)", *others]

    summary = [
        ["", "Gate", "Same text", "Top 5"],
        ["Faults caught", *(share(faulty, field) for field in checks)],
        ["False alarms", *(share(healthy, field) for field in checks)],
        ["Faults with a suspect, rightly named", share(listed, "named"), "", ""],
        ["Faults with none, called unexplained", share(unlisted, "named"), "", ""],
    ]
    head = ["Max regret / lowest limit", "Mean / limit", "Gate", "Same text", "Top 5"]
    parts = [["Healthy run", *head], *map(row, healthy)], [["Fault", *head], *map(row, faulty)]
    return "\n\n".join(map(_markdown, [*parts, summary]))


def _markdown(rows: list[list[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gate", description=__doc__)
    parser.add_argument("--keep", type=Path, help="keep recordings here, and reuse those it holds")
    parser.add_argument("--only", default="", help="only the runs whose name holds this text")
    parser.add_argument("--held-out", action="store_true", help="ten other lost layers instead")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ.update(SAFE_ENVIRONMENT)
    offered = HELD_OUT if options.held_out else [*HEALTHY, *FAULTY]
    chosen = [run for run in offered if options.only in run.label]
    with tempfile.TemporaryDirectory() as scratch:
        setup = set_up(options.keep or Path(scratch))
        missing = [run for run in chosen if not setup.recording_path(run).exists()]
        for engine in ENGINES:
            if on_engine := [run for run in missing if run.engine == engine]:
                record(setup, engine, on_engine)
        reference = ReferenceModel(setup.model_dir, setup.adapters, (), Path(scratch) / "offload")
        outcomes = []
        for run in chosen:
            outcomes.append(judge(setup, run, reference))
            print(f"{run.label}: {outcomes[-1].diagnosis or 'passed'}", file=sys.stderr)
    if options.json:
        print(json.dumps(list(map(asdict, outcomes)), indent=2, default=Measurement.model_dump))
    else:
        print(f"{tables(outcomes)}\n\n{hardware()}")


if __name__ == "__main__":
    main()
