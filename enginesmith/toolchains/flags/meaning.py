"""Gives each flag its current name and one spelling of its value."""

import re
from collections.abc import Mapping
from typing import Any

from enginesmith.errors import InputError, did_you_mean
from enginesmith.mistakes import MAX_SHOWN, all_mistakes, checking
from enginesmith.toolchains.flags.table import (
    DROPPED,
    EVERY_FLAG,
    REFUSED,
    RENAMED,
    STATED_ELSEWHERE,
    TRANSLATED,
    Flag,
)

_TRUTH = {
    **dict.fromkeys(("enable", "true", "on", "yes"), True),
    **dict.fromkeys(("disable", "false", "off", "no"), False),
}


def interpret_flags(
    flags: Mapping[str, Any], table: Mapping[str, Flag] = EVERY_FLAG
) -> tuple[dict[str, Any], list[str]]:
    """The valid flags among those that `read_flags` gave, and a note on each other spelling."""
    current: dict[str, Any] = {}
    notes = []

    def put(name: str, value: Any, origin: str) -> None:
        value = checked_value(name, value, table[name])
        if current.setdefault(name, value) != value:
            raise InputError(
                f"build: {origin} means {name} {value}, but {name} is also given as "
                f"{current[name]}. Keep one of them."
            )

    # Old spellings come last, because they are compared with the current ones.
    names = sorted(flags, key=lambda name: (name in TRANSLATED, name in RENAMED))
    with all_mistakes() as found:
        for name in names:
            value = flags[name]
            with checking():
                if name in table:
                    put(name, value, name)
                elif name in RENAMED or name in TRANSLATED:
                    meanings, origin = _translated(name, value, current, table)
                    for new, meaning in meanings.items():
                        put(new, meaning, origin)
                    using = " and ".join(_spelled(new, current[new]) for new in meanings)
                    notes.append(f"build: {origin} is another spelling; using {using}.")
                elif name not in STATED_ELSEWHERE:
                    reason = _why_left_out(name, value, table if len(found) < MAX_SHOWN else {})
                    notes.append(f"build: {name} is left out: {reason}.")
    return current, notes


def _translated(
    name: str, value: Any, current: Mapping[str, Any], table: Mapping[str, Flag]
) -> tuple[dict[str, Any], str]:
    """The current flags that another spelling stands for, and how to refer to it."""
    if name in RENAMED:
        return {RENAMED[name]: value}, name
    if name == "paged_kv_cache":
        return {"kv_cache_type": "paged" if _truth(name, value) else "continuous"}, name
    if name == "gather_all_token_logits":
        both, wanted = ("gather_context_logits", "gather_generation_logits"), _truth(name, value)
        return {each: wanted or current.get(each, False) for each in both}, name
    output = checked_value(name, value, Flag("number"))
    prompt = current.get("max_input_len", table["max_input_len"].default)
    return {"max_seq_len": prompt + output}, f"{name} {output} after {prompt} input tokens"


def _spelled(name: str, value: Any) -> str:
    return name if value is True else f"no {name}" if value is False else f"{name} {value}"


def _why_left_out(name: str, value: Any, table: Mapping[str, Flag]) -> str:
    """Raises for a flag that cannot be left out."""
    if name in DROPPED:
        return DROPPED[name]
    if name in REFUSED:
        raise InputError(f"build: remove {name}: {REFUSED[name]}.")
    if name not in EVERY_FLAG:
        known = [*table, *TRANSLATED, "checkpoint_dir", "output_dir"] if table else []
        raise InputError(f"build: unknown flag '{name:.80}'.{did_you_mean(name[:80], known)}")
    if name != "gpus_per_node" and checked_value(name, value, EVERY_FLAG[name]) != "disable":
        raise InputError(f"build: this version of trtllm-build has no {name}. Remove it.")
    return "this version of trtllm-build has no such flag"


def checked_value(name: str, value: Any, flag: Flag) -> Any:
    """A flag's value in its one spelling. Raises if the flag cannot have that value."""
    if isinstance(value, str) and re.search(r"[$`<]|\{\{", value):
        raise InputError(
            f"build: {name} is {value!r:.80}, which only its script could fill in. Write the "
            "value, or set the variable once above the command, as in BATCH=8."
        )
    if flag.kind == "switch":
        return _truth(name, value)
    if flag.kind == "number":
        if type(value) is not int or not flag.minimum <= value <= flag.maximum:
            found = "no number" if value is True else repr(value)[:80]
            raise InputError(
                f"build: {name} needs a whole number from {flag.minimum} to "
                f"{flag.maximum:,}, found {found}."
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
        raise InputError(f"build: {name} is either true or false, found {value!r:.80}.")
    return _TRUTH[word]


def _option(name: str, value: Any, flag: Flag) -> str:
    word = str(value).lower()
    synonyms = () if word not in _TRUTH else ("enable", "auto") if _TRUTH[word] else ("disable",)
    for meaning in (word, *synonyms):
        if meaning in flag.options:
            return meaning
    raise InputError(
        f"build: {name} cannot be {value!r:.80}. Use one of {', '.join(flag.options)}."
    )
