"""Turns a mapping or a pasted command line into one mapping. Knows no flag by name."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

from enginesmith.errors import InputError

_NUMBER = re.compile(r"-?[0-9]{1,18}")
_COMMENT = re.compile(r"(^|\s)#.*")
_FLAG_IN_COMMENT = re.compile(r"(^|\s)#.*?(--\w+)")
# YAML folds a continued line into a backslash and a space.
_CONTINUATION = re.compile(r"\\(\s+|$)")


def read_flags(written: Mapping[str, Any] | str) -> dict[str, Any]:
    """A bare flag becomes True, digits an int, several values a list. Null means left out."""
    pairs = _split_command(written) if isinstance(written, str) else written.items()
    flags: dict[str, Any] = {}
    for spelling, raw in pairs:
        name = str(spelling).strip().lstrip("-").replace("-", "_")
        value = int(raw) if isinstance(raw, str) and _NUMBER.fullmatch(raw.strip()) else raw
        if value is not None and flags.setdefault(name, value) != value:
            raise InputError(
                f"build: {name} is given twice, as {flags[name]!r} and as {value!r}. Keep one."
            )
    return flags


def _without_comments(text: str) -> str:
    """YAML's `>` joins lines, so a comment could silently swallow the flags after it."""
    lines = text.strip().splitlines()
    for line in lines:
        is_commented_out = len(lines) > 1 and line.lstrip().startswith("#")
        if not is_commented_out and (hidden := _FLAG_IN_COMMENT.search(line)):
            raise InputError(
                f"build: {hidden[2]} follows a #, which would hide it. Remove the comment, or "
                "write `build: |` and give the comment a line of its own."
            )
    return _COMMENT.sub("", text)


def _split_command(text: str) -> Iterable[tuple[str, Any]]:
    try:
        words = shlex.split(_CONTINUATION.sub(" ", _without_comments(text)))
    except ValueError as error:
        raise InputError(f"build: cannot read the flags ({error}). Check the quotes.") from None
    if words and PurePosixPath(words[0]).name == "trtllm-build":
        del words[0]
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            groups.append((name, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise InputError(
                f"build: expected a flag such as --max_batch_size, found {word!r}. Give only "
                "trtllm-build's flags, or a mapping of names to values."
            )
    return [(name, values[0] if len(values) == 1 else values or True) for name, values in groups]
