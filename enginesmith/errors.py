"""Expected failures. Each says what was found, what was expected and what to change."""

from collections.abc import Iterable
from difflib import get_close_matches

from enginesmith.redaction import printable


class EnginesmithError(Exception):
    """Base of every expected failure; the CLI prints it without a traceback."""

    exit_code = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(EnginesmithError):
    """A recipe, model, adapter, argument or setting cannot work as given."""

    exit_code = 2


class StageError(EnginesmithError):
    """A stage failed on input that looked valid."""


class TransientError(StageError):
    """A failure that may pass by itself. The only kind that is retried."""


class IntegrityError(EnginesmithError):
    """Stored or transferred bytes are missing or do not match their digest."""


class GateError(EnginesmithError):
    """The engine did not pass validation, or was too slow, and was not published."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error: the nearest known word, else all of a short list."""
    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f" Did you mean '{nearest[0]}'?"
    return f" Known: {', '.join(choices)}." if 0 < len(choices) <= 20 else ""
