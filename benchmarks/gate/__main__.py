"""Judges real runs of SmolLM2-135M-Instruct, healthy and faulty, and prints the gate's record."""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import groupby
from pathlib import Path

from benchmarks.gate.draw import draw_runs
from benchmarks.gate.runs import ADAPTER, Run, Setup
from benchmarks.measure import hardware
from enginesmith.engine.runtime import Recording
from enginesmith.gate.judge.checks import judge_group
from enginesmith.gate.judge.protocol import continuation_of
from enginesmith.gate.reference.model import ReferenceModel
from enginesmith.gate.report import Finding, Measurement
from enginesmith.model.config import read_model
from enginesmith.model.tokens import load_tokens
from enginesmith.sources import local_copy
from enginesmith.values import Value
from tests.support.environment import SAFE_ENVIRONMENT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEED = 2612  # first used after the rules of judge version 3 were frozen


class Outcome(Value):
    """What the gate, and a comparison of text, made of one run."""

    blocked: bool
    finding: Finding | None
    measurement: Measurement | None
    text_differs: bool


Results = list[tuple[Run, Outcome]]


def set_up(folder: Path, model: str) -> Setup:
    """Get the model, and train the demo's adapter unless the folder has it."""
    from demo.train_adapter import train

    model_dir, adapter = local_copy(model, "model"), folder / "adapters" / ADAPTER
    if not (adapter / "adapter_model.safetensors").exists():
        with redirect_stdout(sys.stderr):  # stdout is the record
            train(model_dir, adapter)
    vocab_size = read_model(model_dir).vocab_size
    return Setup(folder, model_dir, load_tokens(model_dir), vocab_size, {ADAPTER: adapter})


def judge(setup: Setup, run: Run, recording: Recording, reference: ReferenceModel) -> Outcome:
    """Put a recording before the gate, which is told nothing of the run's fault."""
    group, engine = setup.group(run), run.engine.under_test(setup)
    result = judge_group(group, recording, reference, engine)
    # An answer is the reference's greedy text exactly when no token has any regret.
    answers = {answer.id: answer for answer in recording.answers}
    continuations = [
        continuation_of(request, answers[request.id], engine.vocabulary)
        for request in group.requests
        if request.id in answers
    ]
    scores = reference.score([each for each in continuations if each])
    return Outcome(
        blocked=result.verdict != "passed",
        finding=result.finding,
        measurement=result.measurement,
        text_differs=len(scores) < len(group.requests) or any(s.regrets.any() for s in scores),
    )


def outcomes(setup: Setup, runs: list[Run]) -> Iterator[tuple[Run, Outcome]]:
    """Record and judge the runs, engine by engine, reusing what the folder holds."""

    def kept(kind: type[Value], run: Run, make: Callable[[], Value]) -> Value:
        path = setup.folder / f"{kind.__name__.lower()}s" / f"{run.label}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(make().model_dump_json())
        return kind.model_validate_json(path.read_bytes())

    for _, same in groupby(sorted(runs, key=lambda run: run.engine.label), lambda r: r.engine):
        reference = None
        with setup.stack:
            for run in same:
                reference = reference or run.engine.reference(setup)
                recording = kept(Recording, run, partial(run.engine.record, setup, run))
                outcome = kept(Outcome, run, partial(judge, setup, run, recording, reference))
                print(" | ".join(_row(run, outcome)), file=sys.stderr)
                yield run, outcome


def tables(results: Results) -> str:
    """Return a row for each run, and then the record."""
    faulty = [(run, outcome) for run, outcome in results if run.cause]
    healthy = [(run, outcome) for run, outcome in results if not run.cause]
    quantized = [each for each in faulty if each[0].engine.is_quantized]
    foreign = [each for each in faulty if each[0].engine.label.startswith("llama.cpp")]
    layers = [each for each in faulty if each[0].cause == "adapter_layer_lost"]
    blocks = [each for each in faulty if each[0].block_fault]
    others = [each for each in faulty if each not in layers + blocks]

    def share(among: Results, holds: Callable[[Run, Outcome], bool]) -> str:
        return f"{sum(holds(*each) for each in among)} of {len(among)}"

    def blocked(title: str, among: Results) -> list[str]:
        gate, text = (lambda _, each: each.blocked), (lambda _, each: each.text_differs)
        return [title, share(among, gate), share(among, text)]

    record = [
        ["", "Gate", "Comparing text"],
        blocked("Faults caught", faulty),
        blocked("... on quantized engines", quantized),
        blocked("... on llama.cpp", foreign),
        blocked("Adapters lost in one layer, caught", layers),
        ["... and named", share(layers, _is_named), ""],
        ["Faults in one block, located", share(blocks, _is_named), ""],
        ["... misplaced", share(blocks, _is_misplaced), ""],
        ["Other faults, rightly named", share(others, _is_named), ""],
        blocked("False alarms", healthy),
    ]
    head = ["Max regret / limit", "Mean / limit", "Log-probability error", "Gate"]
    parts = {"Healthy run": healthy, "Fault": faulty}
    listed = [[[title, *head], *(_row(*each) for each in among)] for title, among in parts.items()]
    return "\n\n".join(map(_markdown, [*listed, record]))


def _is_named(run: Run, outcome: Outcome) -> bool:
    found, fault = outcome.finding, run.block_fault
    if found and fault:
        return (found.layer, found.block) == (fault.layer, fault.block)
    return bool(found and found.cause == run.cause and run.naming in found.summary)


def _is_misplaced(run: Run, outcome: Outcome) -> bool:
    """Tell whether the gate named any place or cause other than the right one."""
    found = outcome.finding
    return bool(found and found.cause != "unexplained") and not _is_named(run, outcome)


def _row(run: Run, outcome: Outcome) -> list[str]:
    found, figures = outcome.measurement, ["", "", ""]
    if found:
        figures = [
            f"{found.max_regret:.3g} / {found.token_limit:.2g}",
            f"{found.mean_regret:.2g} / {found.mean_limit:.2g}",
            f"{found.log_prob_error or 0:.2f}",
        ]
    said = outcome.finding.summary if outcome.finding else "passed"
    right = _is_named(run, outcome) if run.cause else not outcome.blocked
    return [run.label, *figures, said if right else f"**{said}** (miss)"]


def _markdown(rows: list[list[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gate", description=__doc__)
    parser.add_argument("--keep", type=Path, help="keep results here, and reuse those it holds")
    parser.add_argument("--only", default="", help="only the runs whose name matches this pattern")
    parser.add_argument("--seed", type=int, default=SEED, help="draws the faults and the prompts")
    parser.add_argument("--model", default=MODEL, help="a local copy of that model")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ.update(SAFE_ENVIRONMENT)
    runs = [run for run in draw_runs(options.seed) if re.search(options.only, run.label)]
    with tempfile.TemporaryDirectory() as scratch:
        results = list(outcomes(set_up(options.keep or Path(scratch), options.model), runs))
    if options.json:
        print(json.dumps({run.label: each.model_dump() for run, each in results}, indent=2))
    else:
        print(f"{tables(results)}\n\nSeed {options.seed}, on {hardware()}")


if __name__ == "__main__":
    main()
