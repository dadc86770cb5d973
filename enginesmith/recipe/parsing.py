"""YAML that means what it looks like, within limits."""

import re
from typing import Any

import yaml

from enginesmith.errors import InputError

MAX_RECIPE_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 100_000

# YAML 1.1 would turn the version 1.10 into 1.1, the commit 0123456 into octal and the prompt
# "no" into false. Only these are converted; the schema reads the rest from its text.
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,39}")
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class _ProblemError(Exception):
    def __init__(self, mark: Any, text: str) -> None:
        super().__init__(f"line {mark.line + 1}: {text}")


def parse_yaml(text: str, origin: str) -> Any:
    try:
        _check_events(text)
        root = yaml.compose(text, _Loader)
        return None if root is None else _Builder().build(root, 0)
    except _ProblemError as error:
        raise InputError(f"{origin}, {error}") from None
    except yaml.MarkedYAMLError as error:
        if "nesting" in str(error.problem):  # libyaml looks ahead, and may meet its own limit first
            raise InputError(f"{origin}, {_too_deep(error.problem_mark)}") from None
        where = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise InputError(
            f"{origin}{where} is not valid YAML: {error.problem}. Indent with spaces, and put "
            "text that holds ': ', '#' or '\\' in single quotes."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}. Save it as plain text.") from None


def _too_deep(mark: Any) -> _ProblemError:
    return _ProblemError(mark, f"nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _check_events(text: str) -> None:
    """Before composing, which recurses without a limit."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep(event.start_mark)
        if (tag := getattr(event, "tag", None)) is not None:
            raise _ProblemError(event.start_mark, f"a recipe takes no YAML tag. Remove {tag}.")


class _Builder:
    """Counts as it goes, because aliases can expand a small file without bound."""

    def __init__(self) -> None:
        self._count = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise _ProblemError(node.start_mark, f"over {MAX_VALUES:,} values. Use fewer aliases.")
        if depth > MAX_DEPTH:
            raise _too_deep(node.start_mark)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if getattr(node, "style", None):
            return node.value
        if _INTEGER.fullmatch(node.value):
            return int(node.value)
        return _WORDS.get(node.value.lower(), node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _ProblemError(key.start_mark, "a key must be plain text.")
            if key.value in own:
                raise _ProblemError(key.start_mark, f"'{key.value}' is given twice. Keep one.")
            own[key.value] = self.build(value, depth)
        inherited = own.pop("<<", [])
        for base in inherited if isinstance(inherited, list) else [inherited]:
            if not isinstance(base, dict):
                raise _ProblemError(node.start_mark, "'<<' takes a mapping or a list of them.")
            own = base | own
        return own
