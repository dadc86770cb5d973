"""The recipe's `benchmark` section."""

from enginesmith.values import Section


class BenchSettings(Section):
    max_slowdown_percent: float | None = None
