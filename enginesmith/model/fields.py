"""Typed access to a Hugging Face or PEFT config, with errors that name the field."""

import json
import sys
from dataclasses import dataclass
from typing import Any

from enginesmith.errors import InputError

MAX_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Fields:
    """A null counts as absent. A field that is absent and has no default is an error."""

    values: dict[str, Any]
    origin: str
    """Such as "The model's config.json"."""

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def count(
        self, name: str, default: int | None = None, most: int = MAX_SIZE, least: int = 1
    ) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.expected(name, f"a whole number from {least} to {most:,}, in bare digits")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise self.expected(name, "a number above zero")
        return float(value)

    def flag(self, name: str) -> bool:
        value = self.get(name, False)
        if not isinstance(value, bool):
            raise self.expected(name, "true or false")
        return value

    def text(self, name: str, default: str | None = None) -> str:
        value = self.get(name, default)
        if not isinstance(value, str):
            raise self.expected(name, "text")
        return value

    def texts(self, name: str) -> list[str]:
        value = self.get(name, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.expected(name, "a list of names")
        return value

    def section(self, name: str) -> "Fields":
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise self.expected(name, "an object")
        return Fields(value, f"{self.origin}, under {name},")

    def expected(self, name: str, kind: str) -> InputError:
        return self.refusal(name, f"It must be {kind}: correct it.")

    def refusal(self, name: str, reason_and_fix: str) -> InputError:
        if name not in self.values:
            return InputError(f"{self.origin} has no {name}. {reason_and_fix}")
        found = json.dumps(self.values[name])
        shown = found if len(found) <= 200 else f"{found[:200]}..."
        return InputError(f"{self.origin} has {name} = {shown}. {reason_and_fix}")
