"""The report for a terminal, a Prefect artifact and a browser. Model output stays text in each."""

from enginesmith.gate.render.page import write_report
from enginesmith.gate.render.text import markdown, terminal

__all__ = ["markdown", "terminal", "write_report"]
