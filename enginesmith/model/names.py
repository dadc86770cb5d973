"""Tensor names and shapes as trainers leave them, and what each kind of damaged save means."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from enginesmith.errors import InputError
from enginesmith.model.stored import StoredTensor

T = TypeVar("T")

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
PEFT_PREFIX = "base_model.model."

_WRAPPERS = {
    "_orig_mod": "torch.compile",
    "module": "DistributedDataParallel or DeepSpeed",
    "_fsdp_wrapped_module": "FSDP",
    "_checkpoint_wrapped_module": "activation checkpointing",
    "pretrained_model": "TRL's value-head wrapper",
    "base_model": "PEFT",
}
_ROOTS = ("layers.", "embed_tokens.", "norm.")

# Files that stand in a folder in place of weights that transformers or PEFT would find.
_OTHER_FORMATS = {
    r"adapters\.(safetensors|npz)": "an MLX adapter. Fuse it with `mlx_lm.fuse`",
    r".*\.gguf": "GGUF, for llama.cpp. Use the model's original repository",
    r"consolidated.*\.(pth|safetensors)": (
        "Meta's or Mistral's own format. Use the model's transformers release"
    ),
    r".*\.distcp|pytorch_model_fsdp.*": "a sharded FSDP save. Run `accelerate merge-weights`",
    r"zero_to_fp32\.py|.*_model_states\.pt": "a DeepSpeed save. Run its zero_to_fp32.py",
    r"rank\d+\.(safetensors|engine)": "TensorRT-LLM's own output. Give the Hugging Face model",
    r"(pytorch_)?model-\d+-of-\d+\.\w+": "a shard without its index. Copy the .index.json too",
    r"model\.\w+\.safetensors": "a variant of the weights. Rename it to model.safetensors",
}


def model_name(name: str) -> str:
    """A model's tensor under its usual name. transformers adds or drops one `model.` in front."""
    if name.startswith(_ROOTS):
        return f"model.{name}"
    return name.removeprefix("model.") if name.startswith(("model.model.", "model.lm_")) else name


def adapter_name(name: str) -> str:
    """An adapter's tensor under the name that PEFT saves, whatever wrapped it in training."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS and part != "default"]
    inner = re.sub(r"^(model\.)*", "", ".".join(parts))
    if inner.startswith(_ROOTS):
        return f"{PEFT_PREFIX}model.{inner}"
    return PEFT_PREFIX + inner if inner.startswith("lm_head.") else name


def renamed(tensors: Mapping[str, T], rename: Callable[[str], str]) -> dict[str, T]:
    """The tensors under their new names, which must all differ."""
    first: dict[str, str] = {}
    for name in tensors:
        if (other := first.setdefault(rename(name), name)) != name:
            raise InputError(
                f"The weights hold both {other!r} and {name!r}, which name the same tensor. "
                "Save them again, into an empty folder."
            )
    return {new: tensors[old] for new, old in first.items()}


def other_format(files: Collection[str]) -> str:
    """A sentence on the foreign weights among these file names, to append to an error; or ""."""
    for pattern, meaning in _OTHER_FORMATS.items():
        for name in sorted(files):
            if re.fullmatch(pattern, name):
                return f" Its {name} is {meaning}."
    return ""


def cause_of_mismatch(
    tensors: Mapping[str, StoredTensor], expected: Mapping[str, tuple[int, ...]]
) -> str:
    """Why tensors are not those that were expected, and the cure."""
    stray, missing = tensors.keys() - expected.keys(), expected.keys() - tensors.keys()
    misshapen = {
        name: t.shape for name, t in tensors.items() if expected.get(name, t.shape) != t.shape
    }
    is_model = EMBEDDING in expected
    if not tensors or any(0 in shape for shape in misshapen.values()):
        return (
            "The save is empty: the weights were not gathered from the training processes. With "
            "DeepSpeed ZeRO-3, set stage3_gather_16bit_weights_on_model_save or run "
            "zero_to_fp32.py; with FSDP, save a full state dict."
        )
    if any("flat_param" in name for name in stray) or any(
        len(shape) < len(expected[name]) for name, shape in misshapen.items()
    ):
        return "These are one FSDP process's flattened shards. Save a full state dict."
    if is_model and any("lora_" in name or ".base_layer." in name for name in stray):
        return (
            "This is a PEFT model, saved with its adapter still apart. Call merge_and_unload() "
            "before saving, or save the adapter alone."
        )
    parts = {part for name in stray for part in name.split(".")}
    if wrapper := next((part for part in _WRAPPERS if is_model and part in parts), None):
        return (
            f"The names carry the prefix '{wrapper}.', left by {_WRAPPERS[wrapper]}, with which "
            "transformers would not load them either. Save the unwrapped model, or remove that "
            "from every name."
        )
    if missing == {HEAD}:
        return (
            "If the model shares its embeddings with its head, set tie_word_embeddings to true. "
            "Otherwise it was saved without its head: save it from AutoModelForCausalLM."
        )
    if misshapen and misshapen.keys() <= {EMBEDDING, HEAD}:
        rows = next(iter(misshapen.values()))[0]
        return f"If tokens were added in training, set vocab_size to {rows}."
    return "Use weights and a config that belong together."
