"""One line of a doctor's report."""

from collections.abc import Callable
from typing import Literal

from enginesmith.errors import EnginesmithError
from enginesmith.redaction import redact
from enginesmith.values import Value


class CheckResult(Value):
    subject: str
    status: Literal["ok", "note", "missing", "mismatch"]
    """A note is a difference that does not stop an engine from loading."""
    detail: str

    @property
    def is_problem(self) -> bool:
        return self.status in ("missing", "mismatch")


def missing(subject: str, why: object) -> CheckResult:
    return CheckResult(subject=subject, status="missing", detail=redact(str(why)))


def attempt(subject: str, describe: Callable[[], str]) -> CheckResult:
    """Uses the checks that the real work does, so that both say the same."""
    try:
        return CheckResult(subject=subject, status="ok", detail=describe())
    except EnginesmithError as error:
        return missing(subject, error)
