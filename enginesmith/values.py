"""Base classes and small types shared by recipes and stored documents."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from enginesmith.errors import InputError, did_you_mean

Dtype = Literal["float16", "bfloat16", "float32"]
DTYPE_BYTES: dict[str, int] = {"float16": 2, "bfloat16": 2, "float32": 4}
LONGEST_WAIT_SECONDS = 1_000_000  # poll() overflows a little above twice this
MAX_TOKENS = 1 << 24  # the longest context of any open model is 10 million
MAX_BATCH_SIZE = 1 << 16

T = TypeVar("T")

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}")


class Value(BaseModel):
    """An immutable document. Unknown keys are ignored, so that old readers open newer ones."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)


class Section(Value):
    """A part of a recipe. People write these, so an unknown key is a mistake."""

    model_config = ConfigDict(
        extra="forbid",
        serialize_by_alias=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known:
                    raise ValueError(f"unknown key '{key}'.{did_you_mean(str(key), known)}")
        return data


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
    return [value] if isinstance(value, int) else value


Name = Annotated[str, AfterValidator(_valid_name)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_boolean)]
Tokens = Annotated[Count, Field(le=MAX_TOKENS)]
BatchSize = Annotated[Count, Field(le=MAX_BATCH_SIZE)]
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(_listed)]
"""A list of words or numbers, which may be written without its brackets."""
