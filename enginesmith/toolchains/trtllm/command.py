"""The trtllm-build command line: written at planning, checked against the worker's builder."""

import logging
from collections.abc import Mapping
from typing import Any

from enginesmith.errors import InputError
from enginesmith.toolchains.flags.table import KNOWN_FLAGS, Series, flags_of
from enginesmith.toolchains.interface import EnginePlan
from enginesmith.toolchains.trtllm.environment import Installation
from enginesmith.toolchains.trtllm.resolution import Resolution, as_builder_input
from enginesmith.toolchains.trtllm.versions import series_of

log = logging.getLogger(__name__)

_LIMITS = ("max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens")


def build_command(resolution: Resolution, series: Series, dtype: str) -> tuple[str, ...]:
    """Made from the resolved values, so that engines with one key are built by one command."""
    table = flags_of(series)
    extras = {name: v for name, v in resolution.given.items() if not table[name].touches_engine}
    words = ["trtllm-build", "--checkpoint_dir", "CHECKPOINT_DIR", "--output_dir", "ENGINE_DIR"]
    for name, value in (as_builder_input(resolution.flags) | extras).items():
        default = dtype if table[name].default == "auto" else table[name].default
        if value != default or name in (*_LIMITS, "max_lora_rank"):
            words += _words(name, value)
    return tuple(words)


def fit_to_builder(plan: EnginePlan, installed: Installation) -> list[str]:
    """The plan's arguments for this builder, whose flags may differ from our table's.

    A flag or value that it lacks is refused. Where its default differs, the planned value is
    spelled out, so that the engine is still the one that the key describes.
    """
    arguments = list(plan.command[1:])
    table = flags_of(series_of(installed.version))
    for name, value in as_builder_input(plan.flags).items():
        theirs = installed.flags.get(name)
        is_passed = f"--{name}" in arguments
        if theirs is None:
            if is_passed:
                raise _mismatch(installed, f"has no --{name}")
        elif is_passed:
            for word in _words(name, value)[1:]:
                if theirs.choices and word not in theirs.choices:
                    raise _mismatch(installed, f"does not accept --{name} {word}")
        elif theirs.default not in (None, table[name].default) and value is not None:
            if value is False:
                raise _mismatch(installed, f"has --{name} on by default")
            log.info(
                "This trtllm-build's %s defaults to %s; passing %s", name, theirs.default, value
            )
            arguments += _words(name, value)
    return arguments


def table_differences(installed: Installation) -> list[str]:
    table = flags_of(series_of(installed.version))
    found = [f"it also has {name}" for name in installed.flags if name not in KNOWN_FLAGS]
    for name, ours in table.items():
        if (theirs := installed.flags.get(name)) is None:
            found.append(f"it lacks {name}")
        elif theirs.default not in (None, ours.default):
            found.append(f"{name} defaults to {theirs.default}, not {ours.default}")
    return found


def differences(flags: Mapping[str, Any], build_config: Mapping[str, Any]) -> list[str]:
    """Sizes that the built engine's config records differently from the plan."""
    built = {**build_config, **build_config.get("plugin_config", {})}
    return [
        f"{name} {flags[name]} -> {built[name]}"
        for name in (*_LIMITS, "opt_num_tokens", "max_draft_len", "tokens_per_block")
        if name in built and flags[name] not in (None, built[name])
    ]


def _words(name: str, value: Any) -> list[str]:
    if value is None or isinstance(value, bool):
        return [f"--{name}"] if value else []
    return [f"--{name}", *map(str, value if isinstance(value, list) else [value])]


def _mismatch(installed: Installation, problem: str) -> InputError:
    return InputError(
        f"The trtllm-build of {installed.python} {problem}, unlike the TensorRT-LLM "
        f"{installed.version} that enginesmith knows. Remove the flag from the recipe, or install "
        "that version's released wheel."
    )
