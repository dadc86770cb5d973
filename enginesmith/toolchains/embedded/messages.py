"""What an owner and its ranks say to each other.

Only built-in types travel, since the two sides may have different versions of NumPy.
"""

from typing import NamedTuple

NO_ADAPTER = -1


class Ready(NamedTuple):
    details: dict[str, str]


class Failed(NamedTuple):
    reason: str


class LoadAdapter(NamedTuple):
    adapter: int
    pieces: list[tuple[int, str, int, bytes, bytes]]
    """Layer within the stage, module, LoRA rank, and this rank's A and B in float32."""


class DropAdapter(NamedTuple):
    adapter: int


class Row(NamedTuple):
    """One request's part of a step."""

    sequence: int
    start: int
    """The position of the first token."""
    tokens: list[int]
    adapter: int
    scored: int
    """Logits are computed for this many of the last tokens."""
    candidates: int
    """How many of the best logits to send back for each of those."""


class Step(NamedTuple):
    """One pass through the model. The cache of a sequence without a row is freed."""

    rows: list[Row]


class Scores(NamedTuple):
    """One row's best logits in one rank's part of the vocabulary, for each scored token."""

    finite: bool
    ids: list[list[int]]
    logits: list[list[float]]
    log_sums: list[float]
    """The log of the sum of exponentials of all the logits in this part."""


Order = LoadAdapter | DropAdapter | Step
