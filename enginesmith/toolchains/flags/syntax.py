"""Turns a mapping, or a command as it stands in a shell script, into one mapping of flags.

Nothing is ever run, and nothing is read from this machine's environment.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from enginesmith.mistakes import all_mistakes, mistake
from enginesmith.redaction import redact

MAX_WORDS = 2000

_NUMBER = re.compile(r"-?[0-9]{1,18}")
_COMMENT = re.compile(r"(?<!\S)#.*")
_FLAG = re.compile(r"(?<![\w-])--\w[\w-]*")
# What web pages and word processors make of spaces, quotes and a flag's dashes.
_TYPOGRAPHY = str.maketrans("\xa0“”‘’", " \"\"''", "\u200b")
_LONG_DASH = re.compile(r"(?<!\S)[–—]-?(?=[a-z])")
# YAML folds a continued line into a backslash and a space. Windows continues with ^ or `.
_CONTINUATION = re.compile(r"\\(\s+|$)|(?<=\s)[`^](\s+|$)")
_PLACEHOLDER = re.compile(
    r"\$\(\([^()\n]*\)\)|\$\([^()\n]*\)|`[^`\n]*`|<\w[^<>\n]*>|\{\{[^{}\n]*\}\}"
)
_ASSIGNMENT = re.compile(r"^([A-Za-z_]\w*)\+?=(.*)", re.S)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}$]*))?\})")
_BUILDER = re.compile(r"!?(.*/)?(trtllm-build|build\.py|tensorrt_llm\.commands\.build)")
_OTHER_PROGRAM = re.compile(
    r"(?!--)(.*/)?(python[\d.]*|mpirun|\w+\.(py|sh)|trtllm-(build|serve|bench))"
)
_OPERATOR = re.compile(r"[|&;>]+")
_BRANCHES = {"if", "then", "else", "fi", "case", "esac", "for", "while", "do", "done"}
_HOUSEKEEPING = {"echo", "cd", "cp", "mv", "ls", "du", "mkdir", "exit", "}", *_BRANCHES}
_CONVERTER_FLAGS = ("--model_dir", "--dtype", "--tp_size", "--pp_size", "--qformat")


def read_flags(written: Mapping[str, Any] | str) -> dict[str, Any]:
    """A bare flag becomes True, digits an int, several values a list. Null means left out."""
    return read_command(written)[0]


@all_mistakes()
def read_command(written: Mapping[str, Any] | str) -> tuple[dict[str, Any], list[str]]:
    """The flags as `read_flags` gives them, and a note on all else that a pasted command holds."""
    notes: list[str] = []
    pairs = _pairs(_arguments(written, notes)) if isinstance(written, str) else written.items()
    flags: dict[str, Any] = {}
    for spelling, raw in pairs:
        name = str(spelling).strip().lstrip("-").replace("-", "_")
        value = int(raw) if isinstance(raw, str) and _NUMBER.fullmatch(raw.strip()) else raw
        if value is not None and flags.setdefault(name, value) != value:
            mistake(
                f"build: {name} is given twice, as {flags[name]!r:.80} and as {value!r:.80}. "
                "Keep one."
            )
    return flags, notes


def _arguments(text: str, notes: list[str]) -> list[str]:
    """The builder's own words, with the variables that the text itself sets filled in."""
    words = _words(_without_comments(text.translate(_TYPOGRAPHY), notes))
    start = next((n for n, word in enumerate(words) if _BUILDER.fullmatch(word)), -1)
    before, words = words[: max(start, 0)], words[start + 1 :]
    end = next((n for n in range(len(words)) if _ends_command(words, n)), len(words))
    words, after = words[:end], words[end:]
    # The flags of a script that converts or runs would be lost, and they matter.
    scripts = [word for word in before if word.endswith(".py") and "=" not in word]
    converters = scripts or [word for word in before if word.startswith(_CONVERTER_FLAGS)]
    for program in (*converters[:1], *_next_command(after)):
        mistake(
            f"build: it holds another command, at {program!r:.80}. Keep only trtllm-build. What "
            "convert_checkpoint.py was told goes in `dtype`, `tp_size` and `quantization`."
        )
    variables = read_variables(before)
    # A script's variables may hold credentials, so the note shows only their names.
    around = (_ASSIGNMENT.sub(r"\1=...", word) for word in (*before, *after) if word != "$")
    if rest := redact(" ".join(around)):
        notes.append(f"build: only the flags are used, not what is around them: {rest:.200}")
    return [part for word in words for part in _split(word, variables)]


def _without_comments(text: str, notes: list[str]) -> str:
    lines = text.strip().splitlines()
    for line in lines:
        if (comment := _COMMENT.search(line)) and (hidden := _FLAG.findall(comment[0])):
            if len(lines) > 1 and line.lstrip().startswith("#"):
                notes += [f"build: {flag[2:]} is left out: it is in a comment." for flag in hidden]
            else:  # the lines may have been joined, and then the comment ended before the flag
                mistake(
                    f"build: {hidden[0]} follows a #, which would hide it. Remove the comment, or "
                    "write `build: |` and give the comment a line of its own."
                )
    return _COMMENT.sub("", text)


def _words(text: str) -> list[str]:
    text = _CONTINUATION.sub(" ", _LONG_DASH.sub("--", text))
    text = _PLACEHOLDER.sub(lambda found: re.sub(r"[\s|&;>]", r"\\\g<0>", found[0]), text)
    lexer = shlex.shlex(re.sub(r"(?<=\s)[12]>", ">", text), posix=True, punctuation_chars="|&;>")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        mistake(f"build: cannot read the flags ({error}). Check the quotes.")
        return []
    if len(words) > MAX_WORDS:
        mistake(f"build: it has {len(words):,} words, over the limit of {MAX_WORDS:,}.")
        return []
    return words


def _ends_command(words: list[str], index: int) -> bool:
    is_program = _OTHER_PROGRAM.fullmatch(words[index]) and words[index - 1] != "--model_cls_file"
    return bool(is_program or _OPERATOR.fullmatch(words[index]) or words[index] in _HOUSEKEEPING)


def _next_command(words: list[str]) -> list[str]:
    """The first word after the builder's arguments that does more than redirect its output."""
    for previous, word in zip(["", *words], words, strict=False):
        starts_command = previous in ("", ";", "&", "&&", "||") and not (
            _OPERATOR.fullmatch(word) or word in _HOUSEKEEPING
        )
        if starts_command or word.startswith("--") or _OTHER_PROGRAM.fullmatch(word):
            return [word]
    return []


def read_variables(words: Sequence[str]) -> dict[str, str]:
    """The variables that a script sets. One that is set twice or under a condition stays open."""
    assignments = list(filter(None, map(_ASSIGNMENT.fullmatch, words)))
    times = Counter(assignment[1] for assignment in assignments)
    has_branches, variables = not _BRANCHES.isdisjoint(words), dict[str, str]()
    for name, value in (assignment.groups() for assignment in assignments):
        is_certain = times[name] == 1 and not has_branches
        variables[name] = fill_variables(value, variables) if is_certain else f"${name}"
    return variables


def fill_variables(word: str, variables: Mapping[str, str]) -> str:
    """The word with each variable that is known, or has a default, replaced by its value."""

    def value(found: re.Match[str]) -> str:
        return variables.get(found[1] or found[2], found[0] if found[3] is None else found[3])

    filled = _VARIABLE.sub(value, word[:1000])
    return filled if len(filled) <= 1000 else word  # variables can double at every line


def _split(word: str, variables: Mapping[str, str]) -> list[str]:
    """A variable may hold several flags, as in EXTRA="--workers 2"."""
    filled = fill_variables(word, variables) if "$" in word else word
    return filled.split() if filled != word and _FLAG.search(filled) else [filled] * bool(filled)


def _pairs(words: list[str]) -> Iterator[tuple[str, Any]]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            groups.append((name, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        elif word is words[0]:
            mistake(
                f"build: expected a flag such as --max_batch_size, found {word!r:.80}. Give a "
                "trtllm-build command, or a mapping of names to values."
            )
    for name, values in groups:
        # A path is left out unread, so nothing else would notice the words after it.
        is_path = name.endswith(("_dir", "timing_cache")) and name != "--lora_dir"
        for value in values[1:]:
            if is_path or (value.startswith(("$", "-")) and name != "--lora_dir"):
                mistake(f"build: {value!r:.80} may stand for flags. Write them out, with --.")
                values = values[:1]
                break
        yield name, values[0] if len(values) == 1 else values or True
