"""What trtllm-build's flags mean where nothing is built."""

from dataclasses import replace

from enginesmith.mistakes import mistake
from enginesmith.toolchains.flags.table import NEWEST
from enginesmith.toolchains.interface import EngineRequest
from enginesmith.toolchains.trtllm.resolution import Resolution, resolve

TRANSLATED = (
    "max_batch_size",
    "max_input_len",
    "max_seq_len",
    "max_num_tokens",
    "tokens_per_block",
    "lora_plugin",
    "lora_target_modules",
    "max_lora_rank",
)
"""The flags that have a counterpart in trtllm-serve's configuration."""

# What the backend does without being asked. Any other value of these flags is refused.
_ALWAYS = {
    "kv_cache_type": "paged",
    "remove_input_padding": "enable",
    "context_fmha": "enable",
    "use_paged_context_fmha": "enable",
    "max_beam_width": 1,
}


def translate(request: EngineRequest) -> Resolution:
    """Refuse each flag that has no counterpart, and resolve the rest as the last builder does.

    An engine and its twin without one therefore take the same requests.
    """
    resolution = resolve(request, NEWEST)
    notes = list(resolution.notes)
    for name, value in resolution.given.items():
        if name in _ALWAYS and value == _ALWAYS[name]:
            notes.append(f"build: {name} {value} is left out: the pytorch backend always does so.")
        elif name not in TRANSLATED:
            flag = f"{name} {value}" if name in _ALWAYS else name
            mistake(f"build: {flag} has no counterpart in the pytorch backend. Remove it.")
    return replace(resolution, notes=notes)
