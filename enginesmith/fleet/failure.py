"""An error on its way from one process to another."""

from enginesmith import errors
from enginesmith.redaction import redact
from enginesmith.values import Value

_KINDS = (errors.InputError, errors.IntegrityError, errors.GateError, errors.TransientError)


class Failure(Value):
    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), errors.StageError)
        expected = isinstance(error, errors.EnginesmithError)
        return cls(kind=kind.__name__, message=str(error) if expected else redact(repr(error)))

    def error(self) -> errors.EnginesmithError:
        kinds = {kind.__name__: kind for kind in _KINDS}
        return kinds.get(self.kind, errors.StageError)(self.message)
