"""Gives each flag its current name and one spelling of its value."""

from collections.abc import Mapping
from typing import Any

from enginesmith.errors import InputError, did_you_mean
from enginesmith.toolchains.flags.table import (
    DROPPED,
    EVERY_FLAG,
    OWNED,
    RENAMED,
    TRANSLATED,
    Flag,
)

_LARGEST_NUMBER = 2**31 - 1  # the runtimes read sizes as 32-bit integers
_TRUTH = {
    **dict.fromkeys(("enable", "true", "on", "yes"), True),
    **dict.fromkeys(("disable", "false", "off", "no"), False),
}


def interpret_flags(
    flags: Mapping[str, Any], table: Mapping[str, Flag] = EVERY_FLAG
) -> tuple[dict[str, Any], list[str]]:
    """Check what `read_flags` gave. Returns the flags, and notes on those translated or dropped."""
    current: dict[str, Any] = {}
    notes = []

    def put(name: str, value: Any, origin: str) -> None:
        value = checked_value(name, value, table[name])
        if current.setdefault(name, value) != value:
            raise InputError(
                f"build: {origin} means {name} {value}, but {name} is also given as "
                f"{current[name]}. Keep one of them."
            )

    for name, value in flags.items():
        if name in table:
            put(name, value, name)
        elif name in DROPPED:
            notes.append(f"build: {name} is left out: {DROPPED[name]}.")
        elif name in OWNED:
            raise InputError(f"build: remove {name}: {OWNED[name]}.")
        elif name in EVERY_FLAG:
            raise InputError(f"build: this version of trtllm-build has no {name}. Remove it.")
        elif name not in (*RENAMED, *TRANSLATED):
            known = [*table, *TRANSLATED]
            raise InputError(f"build: unknown flag '{name}'.{did_you_mean(name, known)}")
    for old, new in RENAMED.items():
        if old in flags:
            put(new, flags[old], old)
    if _truth("gather_all_token_logits", flags.get("gather_all_token_logits", False)):
        put("gather_context_logits", True, "gather_all_token_logits")
        put("gather_generation_logits", True, "gather_all_token_logits")
    if "paged_kv_cache" in flags:
        kind = "paged" if _truth("paged_kv_cache", flags["paged_kv_cache"]) else "continuous"
        put("kv_cache_type", kind, "paged_kv_cache")
        notes.append(f"build: paged_kv_cache is an old spelling; using kv_cache_type {kind}.")
    if "max_output_len" in flags:
        output = checked_value("max_output_len", flags["max_output_len"], Flag("number"))
        prompt = current.get("max_input_len", table["max_input_len"].default)
        put("max_seq_len", prompt + output, f"max_output_len {output} after {prompt} input tokens")
        notes.append(
            f"build: max_output_len is an old spelling; using max_seq_len {prompt + output} "
            f"(max_input_len {prompt} + max_output_len {output})."
        )
    return current, notes


def checked_value(name: str, value: Any, flag: Flag) -> Any:
    if flag.kind == "switch":
        return _truth(name, value)
    if flag.kind == "number":
        if type(value) is not int or not flag.minimum <= value <= _LARGEST_NUMBER:
            found = "no number" if value is True else repr(value)
            raise InputError(
                f"build: {name} needs a whole number from {flag.minimum} to "
                f"{_LARGEST_NUMBER:,}, found {found}."
            )
        return value
    if flag.kind == "choice":
        return _option(name, value, flag)
    items = value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()
    if not items or isinstance(value, bool):
        raise InputError(f"build: {name} needs one or more of {', '.join(flag.options)}.")
    return sorted({_option(name, item, flag) for item in items})


def _truth(name: str, value: Any) -> bool:
    if (word := str(value).lower()) not in _TRUTH:
        raise InputError(f"build: {name} is either true or false, found {value!r}.")
    return _TRUTH[word]


def _option(name: str, value: Any, flag: Flag) -> str:
    word = str(value).lower()
    synonyms = () if word not in _TRUTH else ("enable", "auto") if _TRUTH[word] else ("disable",)
    for meaning in (word, *synonyms):
        if meaning in flag.options:
            return meaning
    raise InputError(f"build: {name} cannot be {value!r}. Use one of {', '.join(flag.options)}.")
