"""YAML that means what it looks like, within limits."""

import re
from typing import Any

import yaml

from enginesmith.errors import InputError

MAX_RECIPE_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 100_000

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Flatten it."
_TAG = "tag:yaml.org,2002:"
# YAML's own types would turn the version 1.10 into 1.1, the commit 0123456 into a number and the
# prompt "no" into false. Only these are converted; the schema reads the rest from its text.
_TYPES = {"null": "~|null|", "bool": "true|false", "int": "0|-?[1-9][0-9]{0,39}", "merge": "<<"}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers = {
        None: [(_TAG + name, re.compile(f"({text})$", re.I)) for name, text in _TYPES.items()]
    }


class _ProblemError(Exception):
    def __init__(self, at: Any, text: str) -> None:
        super().__init__(f"line {at.start_mark.line + 1}: {text}")


def parse_yaml(text: str, origin: str) -> Any:
    """The data in a recipe's text. `origin` names it in errors."""
    try:
        _check_events(text)
        if (root := yaml.compose(text, _Loader)) is None:
            return None
        _check_nodes(root)
        return _Loader("").construct_document(root)
    except _ProblemError as error:
        raise InputError(f"{origin}, {error}") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        if "nesting" in str(error.problem):  # libyaml looks ahead, and may meet its own limit first
            raise InputError(f"{origin}{where} is {_TOO_DEEP}") from None
        raise InputError(
            f"{origin}{where} is not valid YAML: {error.problem}. Indent with spaces, and put "
            "text that holds ': ', '#' or '\\' in single quotes."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}. Save it as plain text.") from None


def _check_events(text: str) -> None:
    """Before composing, which recurses without a limit."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _ProblemError(event, _TOO_DEEP)
        if (tag := getattr(event, "tag", None)) is not None:
            raise _ProblemError(event, f"a recipe takes no YAML tag. Remove {tag}.")


def _check_nodes(root: yaml.Node) -> None:
    """Follows aliases, because they can expand a small file without bound."""
    nodes = [(root, 0)]
    for node, depth in nodes:
        if len(nodes) > MAX_VALUES:
            raise _ProblemError(node, f"over {MAX_VALUES:,} values. Use fewer aliases.")
        if depth > MAX_DEPTH:
            raise _ProblemError(node, _TOO_DEEP)
        if isinstance(node, yaml.SequenceNode):
            nodes += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _check_keys(node)
            nodes += [(value, depth + 1) for _, value in node.value]
        elif node.value == "<<":
            node.tag = f"{_TAG}str"


def _check_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _ProblemError(key, "a key must be plain text.")
        if key.value in seen:
            raise _ProblemError(key, f"'{key.value}' is given twice. Keep one.")
        seen.add(key.value)
        key.tag = _TAG + ("merge" if key.value == "<<" else "str")
