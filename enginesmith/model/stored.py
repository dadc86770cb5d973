"""Where a tensor lies in a weight file."""

import math
from dataclasses import dataclass
from pathlib import Path

MAX_HEADER_BYTES = 16 << 20
MAX_DIMENSIONS = 8


class DamagedFileError(Exception):
    """The reader of a format says what is wrong; its caller adds the file and the fix."""


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    """PyTorch's name for it."""
    shape: tuple[int, ...]
    offset: int
    """In bytes, from the start of the file."""
    strides: tuple[int, ...] | None = None
    """In items; None when row-major. Only PyTorch files hold other layouts."""

    @property
    def span(self) -> int:
        """The items from its first to its last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


def sizes(values: object) -> tuple[int, ...]:
    """Check a shape, strides or offsets that came from a header."""
    if (
        not isinstance(values, list | tuple)
        or len(values) > MAX_DIMENSIONS
        or not all(type(value) is int and 0 <= value < 2**63 for value in values)
    ):
        raise DamagedFileError("its header holds an impossible shape or offset")
    return tuple(values)
