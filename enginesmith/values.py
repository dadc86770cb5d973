"""Base classes and small types shared by recipes and stored documents."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from enginesmith.errors import InputError

Dtype = Literal["float16", "bfloat16", "float32"]
DTYPE_BYTES: dict[str, int] = {"float16": 2, "bfloat16": 2, "float32": 4}
LONGEST_WAIT_SECONDS = 1_000_000  # poll() overflows a little above twice this
MAX_TOKENS = 1 << 24  # the longest context of any open model is 10 million
MAX_BATCH_SIZE = 1 << 16
MAX_ADAPTERS = 4096
MAX_DRAFT_TOKENS = 1024
STORED = "stored"
"""The context in which a value is serialized for the store."""

T = TypeVar("T")

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}")


class Value(BaseModel):
    """An immutable document. Unknown keys are ignored, so that old readers open newer ones."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)


class UnknownKeyError(ValueError):
    """A key that its section does not have, with those that it has."""

    def __init__(self, key: str, known: list[str]) -> None:
        self.key, self.known = key, known

    @property
    def nearest(self) -> str | None:
        """The known key that was probably meant."""
        return next(iter(get_close_matches(self.key, self.known, n=1)), None)

    def __str__(self) -> str:
        return f"unknown key '{self.key}'."


class Section(Value):
    """A part of a recipe. People write these, so an unknown key is a mistake."""

    model_config = ConfigDict(
        extra="forbid",
        serialize_by_alias=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    _other_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that a section translates before it is validated, to suggest beside its own."""

    @model_validator(mode="wrap")
    @classmethod
    def _explain_unknown_keys(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(data)
        except ValidationError as error:
            known = [field.alias or name for name, field in cls.model_fields.items()]
            known += cls._other_keys
            problems: list[Any] = error.errors()
            for problem in problems:
                if problem["type"] == "extra_forbidden":
                    unknown = UnknownKeyError(str(problem["loc"][-1]), known)
                    problem.update(type="value_error", ctx={"error": unknown})
            raise ValidationError.from_exception_data(error.title, problems) from None


def _valid_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a valid name. Use up to 100 lower-case letters, digits, '.', '_' "
            "and '-', starting with a letter or digit."
        )
    return name


def check_name(name: str, what: str) -> str:
    """Check a release, channel or adapter name that did not come through a recipe."""
    try:
        return _valid_name(name)
    except ValueError as error:
        raise InputError(f"{what}: {error}") from None


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, found {str(value).lower()}")
    return value


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


Name = Annotated[str, AfterValidator(_valid_name)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_boolean)]
Tokens = Annotated[Count, Field(le=MAX_TOKENS)]
BatchSize = Annotated[Count, Field(le=MAX_BATCH_SIZE)]
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_listed)]
"""A list of words or numbers, which may be written without its brackets."""
