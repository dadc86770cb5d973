"""Throughput and latency of an engine."""

from enginesmith.bench.dataset import check_benchmark
from enginesmith.bench.result import BenchResult, check_speed
from enginesmith.bench.run import run_benchmark

__all__ = ["BenchResult", "check_benchmark", "check_speed", "run_benchmark"]
