"""What differs between two nested documents, in words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

_LONGEST_VALUE = 80


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Such as "max_batch_size 8 -> 16". Each is named by its last key, or more if that repeats."""
    paths = {path for document in (old, new) for path in _leaves(document, ())}
    return [
        f"{_label(path, paths)} {_show(before)} -> {_show(after)}"
        for path, before, after in changes(old, new)
    ]


def changes(
    old: Mapping[str, Any], new: Mapping[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """The path, old value and new value of every leaf that differs."""
    for key in sorted({*old, *new}):
        before, after = old.get(key), new.get(key)
        if all(side is None or isinstance(side, Mapping) for side in (before, after)):
            yield from changes(before or {}, after or {}, (*path, key))
        elif json.dumps(before, default=str) != json.dumps(after, default=str):
            yield (*path, key), before, after


def describe(path: tuple[str, ...], before: Any, after: Any) -> str:
    """One change in full, such as "limits.max_batch_size 8 -> 16"."""
    return f"{'.'.join(path)} {_show(before)} -> {_show(after)}"


def describe_briefly(path: tuple[str, ...], before: Any, after: Any) -> str | None:
    """One change with its fractions cut to three digits; None if it is too small to show then."""
    before, after = (float(f"{v:.3g}") if isinstance(v, float) else v for v in (before, after))
    return None if before == after else describe(path, before, after)


def _leaves(document: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for key, value in document.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key)


def _label(path: tuple[str, ...], paths: set[tuple[str, ...]]) -> str:
    # A flag's name says enough alone; "version" or an adapter's "rank" needs what it is under.
    if "_" in path[-1] and not any(other != path and other[-1] == path[-1] for other in paths):
        return path[-1]
    return ".".join(path)


def _show(value: Any) -> str:
    if value is None:
        return "none"
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    if len(text) >= 40 and all(character in "0123456789abcdef" for character in text):
        return text[:12]
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
