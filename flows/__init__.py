"""Prefect flows. Each reads as its list of stages."""
