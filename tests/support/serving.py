"""Edits a generated Triton repository, as a person filling in templates by hand might."""

import json
import re


def set_parameter(repository, model, key, value):
    config = repository / model / "config.pbtxt"
    entry = re.compile(rf'(key: "{key}"\s+value {{\s+string_value: )"[^"]*"')
    text, count = entry.subn(lambda m: m[1] + json.dumps(value), config.read_text())
    assert count == 1, f"{model} has no parameter {key}"
    config.write_text(text)
