"""YAML that means what it looks like, within limits."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from enginesmith.errors import InputError

MAX_RECIPE_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 100_000
MAX_CHARACTERS = 16 << 20

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep. Flatten it."
_TAG = "tag:yaml.org,2002:"
# YAML's own types would turn the version 1.10 into 1.1, the commit 0123456 into a number and the
# prompt "no" into false. Only these are converted; the schema reads the rest from its text.
_TYPES = {"null": "~|null|", "bool": "true|false", "int": "0|-?[1-9][0-9]{0,39}", "merge": "<<"}
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
# JSON writes an emoji as two escapes, which libyaml refuses.
_ESCAPE = re.compile(r"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.I)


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
        text = _with_plain_syntax(text)
        # A `---` at the end starts a document that holds nothing.
        documents = [node for node in yaml.compose_all(text, _Loader) if node.value != ""]
        if len(documents) > 1:
            raise _ProblemError(documents[1], "a second recipe starts. Give it a file of its own.")
        if not documents:
            return None
        _check_nodes(documents[0], text)
        return _Loader("").construct_document(documents[0])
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


def _with_plain_syntax(text: str) -> str:
    """Mends what a web page or a JSON writer leaves in a recipe, and keeps the text of its values.

    A no-break space between values becomes a space, and a pair of escapes becomes one.
    """
    spaced = text.replace(_NO_BREAK_SPACE, " ")
    parts, end = [], 0
    for scalar in _scalars(_ESCAPE.sub(lambda found: "x" * len(found[0]), spaced)):
        start, stop = scalar.start_mark.index, scalar.end_mark.index
        value = re.sub(r"\n[ \xa0]+", lambda it: it[0].replace("\xa0", " "), text[start:stop])
        if scalar.style == '"':
            value = _ESCAPE.sub(lambda it: json.loads(f'"{it[1]}"') if it[1] else it[0], value)
        parts += [spaced[end:start], value]
        end = stop
    return "".join([*parts, spaced[end:]])


def _scalars(text: str) -> Iterator[Any]:
    """The scalars, checked on the way, because composing would recurse without a limit."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _ProblemError(event, _TOO_DEEP)
        if (tag := getattr(event, "tag", None)) is not None:
            raise _ProblemError(event, f"a recipe takes no YAML tag. Remove {tag}.")
        if isinstance(event, yaml.ScalarEvent):
            yield event


def _check_nodes(root: yaml.Node, text: str) -> None:
    """Follows aliases, because they can expand a small file without bound."""
    nodes, characters = [(root, 0)], 0
    for node, depth in nodes:
        if len(nodes) > MAX_VALUES:
            raise _ProblemError(node, f"over {MAX_VALUES:,} values. Use fewer aliases.")
        if depth > MAX_DEPTH:
            raise _ProblemError(node, _TOO_DEEP)
        if isinstance(node, yaml.SequenceNode):
            nodes += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _check_keys(node, text)
            nodes += [(value, depth + 1) for _, value in node.value]
        elif (characters := characters + len(node.value)) > MAX_CHARACTERS:
            raise _ProblemError(node, f"over {MAX_CHARACTERS:,} characters. Use fewer aliases.")
        elif node.value == "<<":
            node.tag = f"{_TAG}str"


def _check_keys(mapping: yaml.MappingNode, text: str) -> None:
    seen = set()
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _ProblemError(key, "a key must be plain text.")
        if key.value in seen:
            raise _ProblemError(key, f"'{key.value}' is given twice. Keep one.")
        seen.add(key.value)
        key.tag = _TAG + ("merge" if key.value == "<<" else "str")
        if key.value in ("build", "serving") and getattr(value, "style", None) == ">":
            # Folding would join a comment with the next line, and so hide that line's flags.
            value.value = text[value.start_mark.index : value.end_mark.index].partition("\n")[2]
