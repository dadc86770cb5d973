"""Users' prompts: what counts as one, their limits, and the files that hold them."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from enginesmith.errors import InputError
from enginesmith.files import read_text

Prompt = str | tuple[int, ...]
"""Text, or token ids."""

MAX_PROMPTS = 10_000
MAX_PROMPT_LENGTH = 2_000_000  # characters or token ids
MAX_TOTAL_LENGTH = 16 << 20

_FIELDS = ("prompt", "text", "input_ids")
_UNREAD_FORMATS = (".yaml", ".yml", ".toml", ".parquet", ".arrow", ".npy", ".xlsx", ".gz", ".zip")


def checked_prompt(value: Any) -> Prompt:
    """The value as a prompt. Raises ValueError if it is not one."""
    if isinstance(value, str | list | tuple) and len(value) > MAX_PROMPT_LENGTH:
        unit = "characters" if isinstance(value, str) else "token ids"
        raise ValueError(
            f"a prompt has {len(value):,} {unit}, over the limit of {MAX_PROMPT_LENGTH:,}"
        )
    if isinstance(value, str) and value:
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the prompt {value!a:.60} is not valid Unicode") from None
        return value
    is_list = isinstance(value, list | tuple) and value
    if is_list and all(type(id_) is int and id_ >= 0 for id_ in value):
        return tuple(value)
    raise ValueError(
        f"{value!r:.60} is not a prompt. Give quoted text or a list of token ids, and not empty"
    )


def checked_prompts(values: Any) -> tuple[Prompt, ...]:
    """A list of prompts within the limits. A list with every entry commented out is empty."""
    if values is None:
        return ()
    if not isinstance(values, list | tuple):
        raise ValueError('expected a list of prompts, such as ["is sky blue?", [1, 17, 42]]')
    if len(values) > MAX_PROMPTS:
        raise ValueError(f"{len(values):,} prompts are over the limit of {MAX_PROMPTS:,}")
    length = sum(len(value) for value in values if isinstance(value, str | list | tuple))
    if length > MAX_TOTAL_LENGTH:
        raise ValueError(
            f"the prompts hold {length:,} characters and token ids in all, over the limit of "
            f"{MAX_TOTAL_LENGTH:,}"
        )
    return tuple(map(checked_prompt, values))


Prompts = Annotated[tuple[Prompt, ...], BeforeValidator(checked_prompts)]


def read_prompts(path: Path, limit: int = MAX_PROMPTS) -> tuple[Prompt, ...]:
    """The prompts in a text, JSON, JSON Lines or CSV file. The suffix says which it is."""
    suffix = path.suffix.lower()
    if suffix in _UNREAD_FORMATS:
        raise InputError(
            f"{path}: prompts are not read from {suffix} files. Save them as .txt with one on "
            "each line, or as .json, .jsonl or .csv."
        )
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is not plain text: it holds NUL bytes. Save it as UTF-8.")
    prompts: list[Prompt] = []
    try:
        for place, value in _READERS.get(suffix, _lines)(text):
            if len(prompts) == limit:
                raise InputError(f"{path} holds over {limit:,} prompts, the limit. Keep fewer.")
            try:
                prompts.append(checked_prompt(_field(value)))
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
    except ValueError as error:
        raise InputError(f"{path}, {error}. Repair it.") from None
    if not prompts:
        raise InputError(f"{path} holds no prompts. Write one on each line.")
    return tuple(prompts)


def _field(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for field in _FIELDS:
        if field in value:
            return value[field]
    raise ValueError(f"the object has none of the keys {', '.join(_FIELDS)}")


# Each reader yields a value, and before it the place to name if the value is not a prompt.
def _lines(text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield f"line {number}", line


def _json_lines(text: str) -> Iterator[tuple[str, Any]]:
    for place, line in _lines(text):
        try:
            yield place, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: not valid JSON: {getattr(error, 'msg', error)}") from None


def _json(text: str) -> Iterator[tuple[str, Any]]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") != "Extra data":
            raise ValueError(f"not valid JSON: {error}") from None
        yield from _json_lines(text)  # which the `datasets` library saves under this suffix
        return
    if isinstance(value, dict):
        value = value.get("prompts", [value])
    for number, entry in enumerate(value if isinstance(value, list) else [value], start=1):
        yield f"entry {number}", entry


def _table(text: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TOTAL_LENGTH))
    heading = text.lstrip().partition("\n")[0]
    delimiter = max(",\t;", key=heading.count)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        filled = (row for row in rows if any(cell.strip() for cell in row))
        first = next(filled, [])
        names = [cell.strip().lower() for cell in first]
        if all(name.isdecimal() for name in names):  # as TensorRT-LLM's examples keep token ids
            yield from [(f"line {rows.line_num}", _ids(" ".join(first)))] if first else []
            yield from ((f"line {rows.line_num}", _ids(" ".join(row))) for row in filled)
            return
        field = next((field for field in _FIELDS if field in names), None)
        if field is None:
            raise ValueError(f"the first row names none of the columns {', '.join(_FIELDS)}")
        for row in filled:
            if len(row) != len(names):
                raise ValueError(
                    f"line {rows.line_num}: {len(row)} cells under {len(names)} columns. A prompt "
                    "that holds a comma needs double quotes"
                )
            cell = row[names.index(field)]
            yield f"line {rows.line_num}", _ids(cell) if field == "input_ids" else cell
    except csv.Error as error:
        raise ValueError(f"line {rows.line_num}: {error}") from None


def _ids(cell: str) -> list[int | str]:
    words = cell.strip("[] ").replace(",", " ").split()
    return [int(word) if word.isdecimal() else word for word in words]


_READERS = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": _table,
    ".tsv": _table,
}
