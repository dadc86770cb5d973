"""A recipe's `build` section, in trtllm-build's own names. Both toolchains read it."""

from enginesmith.toolchains.flags.agreement import check_agreement, note_changes, plugin_dtype
from enginesmith.toolchains.flags.lora import fit_lora
from enginesmith.toolchains.flags.meaning import interpret_flags
from enginesmith.toolchains.flags.syntax import read_command, read_flags
from enginesmith.toolchains.flags.table import KNOWN_FLAGS

__all__ = [
    "KNOWN_FLAGS",
    "check_agreement",
    "fit_lora",
    "interpret_flags",
    "note_changes",
    "plugin_dtype",
    "read_command",
    "read_flags",
]
