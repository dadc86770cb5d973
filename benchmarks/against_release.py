"""This checkout against commit 7b28b91, side by side: builds, the default gate and conversion.

python -m benchmarks.against_release [--only build|gate|convert] [--rounds 2] [--adapter DIR]
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.convert import GOLDEN
from benchmarks.measure import Command, hardware, interleave, measure
from demo.train_adapter import MODEL, train
from enginesmith.serving.installation import install_triton
from enginesmith.sources import local_copy
from tests.compatibility.released import COMMIT, ROOT, extract_released_code
from tests.support.environment import SAFE_ENVIRONMENT

NOW = "now"
QUICK_ROUNDS = 7
DOCUMENTS = ("report.json", "manifest.json")
Row = tuple[str, dict[str, float], float | None]
"""What was timed, its seconds by version, and the target for their ratio."""


class Comparison:
    """Both versions with one Python, one recipe and one adapter, and a work area for each."""

    def __init__(self, folder: Path, adapter: Path | None, rounds: int) -> None:
        self.folder, self.rounds = folder, rounds
        self.code = {COMMIT: folder / "released", NOW: ROOT}
        extract_released_code(self.code[COMMIT])
        for root in self.code.values():  # an installed package has its bytecode
            for package in ("enginesmith", "flows", "tasks"):
                compileall.compile_dir(root / package, quiet=1)
        self.triton, self.model = install_triton(), local_copy(MODEL, "model")
        self.recipe, self.adapter = folder / "demo/recipe.yaml", folder / ".demo/pirate"
        self.recipe.parent.mkdir()
        show = ["git", "show", f"{COMMIT}:demo/recipe.yaml"]
        self.recipe.write_bytes(subprocess.check_output(show, cwd=ROOT))
        if adapter:
            shutil.copytree(adapter, self.adapter)
        else:
            with redirect_stdout(sys.stderr):
                train(self.model, self.adapter)

    def command(self, version: str, *words: str | Path) -> Command:
        places = [f"PYTHONPATH={self.code[version]}", f"ENGINESMITH_HOME={self.folder / version}"]
        return ["env", *places, sys.executable, "-P", "-m", "enginesmith", *words]

    def in_turns(self, time: Callable[[str], dict[str, float]]) -> dict[str, dict[str, float]]:
        """Return the median of each figure, by version. Each goes first in every other round."""
        found: dict[str, list[dict[str, float]]] = {COMMIT: [], NOW: []}
        for round_ in range(self.rounds):
            for version in list(found)[:: -1 if round_ % 2 else 1]:
                found[version].append(figures := time(version))
                print(version, {k: round(v, 1) for k, v in figures.items()}, file=sys.stderr)
        return {
            name: {v: statistics.median(each[name] for each in found[v]) for v in found}
            for name in figures
        }

    def quickly(self, *words: str | Path, before: Callable[[str], None] | None = None) -> dict:
        commands = {version: self.command(version, *words) for version in self.code}
        timings = interleave(commands, rounds=QUICK_ROUNDS, before=before)
        return {version: timing.wall_seconds for version, timing in timings.items()}

    def cold_build(self, version: str) -> dict[str, float]:
        """Build in an empty work area that has only Triton's wheels, and time each stage."""
        home = self.folder / version
        shutil.rmtree(home, ignore_errors=True)
        (home / "tools").mkdir(parents=True)
        (home / "tools" / self.triton.name).symlink_to(self.triton)
        os.sync()
        whole = measure(self.command(version, "build", self.recipe)).wall_seconds
        release = home / "release"
        measure(self.command(version, "fetch", "smollm2-demo", release))
        report, manifest = (json.loads((release / n).read_bytes()) for n in DOCUMENTS)
        stages = {name: each["wall_seconds"] for name, each in manifest["timings"].items()}
        judging = report["timings"]["reference"]
        return {
            "Cold build": whole,
            "... start-up, planning and publishing": whole - sum(stages.values()),
            "... download, convert and lora": sum(map(stages.get, ("download", "convert", "lora"))),
            "... compiling": stages["build"],
            "... three runtimes answering": stages["validate"] - judging,
            "... judging": judging,
        }

    def builds(self) -> Iterator[Row]:
        for name, seconds in self.in_turns(self.cold_build).items():
            yield name, seconds, 0.75 if name == "Cold build" else None
        yield "Cached build", self.quickly("build", self.recipe), 1

    def gates(self) -> Iterator[Row]:
        """Time `validate` with its defaults, on the release that each version built."""

        def validate(version: str) -> dict[str, float]:
            if not (release := self.folder / version / "release").exists():
                self.cold_build(version)
            originals = ["--model", self.model, "--adapter", f"pirate={self.adapter}"]
            command = self.command(version, "validate", release, *originals)
            return {"Default gate, passing": measure(command).wall_seconds}

        yield from ((name, seconds, 1.2) for name, seconds in self.in_turns(validate).items())

    def conversions(self) -> Iterator[Row]:
        source, out = json.loads(GOLDEN.read_text())["source"], self.folder / "checkpoint"
        model = local_copy(source["hub_id"], "model", revision=source["revision"])

        def clear(_: str) -> None:
            shutil.rmtree(out, ignore_errors=True)
            os.sync()

        words = ("convert", model, out, "--dtype", "float16", "--tp-size", "2")
        yield "Converting 3.4 GB to float16", self.quickly(*words, before=clear), 1


def main() -> None:
    cases = {
        "build": Comparison.builds,
        "gate": Comparison.gates,
        "convert": Comparison.conversions,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases, action="append")
    parser.add_argument("--rounds", type=int, default=2, help="of the cold build and the gate")
    parser.add_argument("--adapter", type=Path, help="the demo's, to save training it")
    options = parser.parse_args()
    for variable in ("ENGINESMITH_STORE", "ENGINESMITH_TOOLS", "PREFECT_API_URL"):
        os.environ.pop(variable, None)
    os.environ.update(SAFE_ENVIRONMENT)
    print(f"{hardware()}\n\n| | {COMMIT} | Now | Ratio | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(Path(folder), options.adapter, options.rounds)
        for case in options.only or cases:
            for name, seconds, target in cases[case](comparison):
                then, now = seconds[COMMIT], seconds[NOW]
                ratio = f"{now / then:.2f} | at most {target}" if target else "|"
                print(f"| {name} | {then:.2f} s | {now:.2f} s | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
