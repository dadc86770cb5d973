"""Times whole processes in turns, so that a busy or drifting machine treats them all alike."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support.environment import SAFE_ENVIRONMENT

Command = Sequence[str | Path]

# Linux counts the memory of a process that forks in its child's peak, so a small one does that.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.perf_counter() - started, usage.ru_utime, usage.ru_stime, usage.ru_maxrss, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Sample:
    wall_seconds: float
    user_seconds: float
    system_seconds: float
    peak_mib: float
    """Resident memory of the largest process."""


@dataclass(frozen=True)
class Timing:
    """Medians over the rounds, but the highest peak."""

    wall_seconds: float
    user_seconds: float
    system_seconds: float
    peak_mib: float
    ratio: float
    """To the peer's wall time in the same round."""
    ratio_range: tuple[float, float]


def measure(command: Command, env: Mapping[str, str] | None = None) -> Sample:
    """Run a command once. It must succeed."""
    with tempfile.NamedTemporaryFile("r") as figures:
        result = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _LAUNCHER, figures.name, *command],
            env={**os.environ, **SAFE_ENVIRONMENT, **(env or {})},
            capture_output=True,
            text=True,
        )
        if result.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
        wall, user, system, peak_kib = map(float, figures.read().split())
    return Sample(wall, user, system, peak_kib / 1024)


def interleave(
    commands: Mapping[str, Command],
    *,
    rounds: int = 5,
    before: Callable[[str], None] | None = None,
    env: Mapping[str, str] | None = None,
) -> dict[str, Timing]:
    """Compare commands with the first, the peer. An extra first round warms caches.

    `before` gets a command's name and runs untimed: use it to delete the last output.
    """
    names = list(commands)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for round_ in range(rounds + 1):
        shift = round_ % len(names)
        for name in names[shift:] + names[:shift]:
            if before:
                before(name)
            sample = measure(commands[name], env)
            if round_:
                samples[name].append(sample)
    return {name: _summarize(samples[name], samples[names[0]]) for name in names}


def _summarize(samples: list[Sample], peer: list[Sample]) -> Timing:
    ratios = [own.wall_seconds / its.wall_seconds for own, its in zip(samples, peer, strict=True)]
    return Timing(
        wall_seconds=statistics.median(sample.wall_seconds for sample in samples),
        user_seconds=statistics.median(sample.user_seconds for sample in samples),
        system_seconds=statistics.median(sample.system_seconds for sample in samples),
        peak_mib=max(sample.peak_mib for sample in samples),
        ratio=statistics.median(ratios),
        ratio_range=(min(ratios), max(ratios)),
    )


def table(timings: Mapping[str, Timing]) -> str:
    """In Markdown, ready for the docs."""
    rows = [
        f"| {name} | {t.wall_seconds:.2f} s | {t.ratio:.2f}x "
        f"({t.ratio_range[0]:.2f} to {t.ratio_range[1]:.2f}) "
        f"| {t.user_seconds:.2f} + {t.system_seconds:.2f} s | {t.peak_mib:.0f} MiB |"
        for name, t in timings.items()
    ]
    header = "| Command | Wall | Ratio | CPU, user + system | Peak memory |\n|---|---|---|---|---|"
    return "\n".join([header, *rows])


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    return f"{next(models, platform.machine())}, {cores} cores, {memory:.0f} GiB"
