"""Prefect tasks: retries, timeouts, logs and artifacts around the library."""
