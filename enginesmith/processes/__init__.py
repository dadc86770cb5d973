"""Subprocesses that are logged, time out, and never outlive the process that started them."""

from enginesmith.processes.child import Child, Outcome, describe_exit, run_process
from enginesmith.processes.threads import side_by_side

__all__ = ["Child", "Outcome", "describe_exit", "run_process", "side_by_side"]
