"""Throughput and latency of a release, in full batches or served under load."""

from enginesmith.bench.compare import change, check_speed, difference, lead
from enginesmith.bench.dataset import Workload, check_benchmark, workload
from enginesmith.bench.noise import Change
from enginesmith.bench.result import BenchResult, Level
from enginesmith.bench.run import benchmark_limits, run_benchmark

__all__ = [
    "BenchResult",
    "Change",
    "Level",
    "Workload",
    "benchmark_limits",
    "change",
    "check_benchmark",
    "check_speed",
    "difference",
    "lead",
    "run_benchmark",
    "workload",
]
