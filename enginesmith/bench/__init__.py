"""Throughput and latency of an engine."""
