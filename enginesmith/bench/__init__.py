"""Throughput and latency of a bare engine, or of a served release under load."""

from enginesmith.bench.compare import change, check_speed, difference, lead
from enginesmith.bench.dataset import Workload, check_benchmark, workload
from enginesmith.bench.noise import Change
from enginesmith.bench.result import BenchResult, Level
from enginesmith.bench.run import run_benchmark

__all__ = [
    "BenchResult",
    "Change",
    "Level",
    "Workload",
    "change",
    "check_benchmark",
    "check_speed",
    "difference",
    "lead",
    "run_benchmark",
    "workload",
]
