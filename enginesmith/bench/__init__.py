"""Measures a release's speed. The names here need no NumPy, so the plain install can compare."""

from enginesmith.bench.compare import change, check_speed, difference, lead
from enginesmith.bench.noise import Change
from enginesmith.bench.result import BenchResult, Level

__all__ = ["BenchResult", "Change", "Level", "change", "check_speed", "difference", "lead"]
