"""Sorts an adapter's saved tensors into LoRA matrices, trained modules and untouched copies."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, load_peft_weights
from torch import Tensor

from enginesmith.errors import StageError
from enginesmith.model.names import PEFT_PREFIX, adapter_name


def lora_weights(folder: Path) -> dict[str, Tensor]:
    """Return an adapter's A and B matrices in float32, under the names that PEFT loads."""
    return {key: tensor.float() for key, tensor in _saved(folder).items() if "lora_" in key}


def trained_modules(model: Any, folders: Iterable[Path]) -> dict[str, Tensor]:
    """Return the weights of adapters' modules_to_save, by the name of the parameter they replace.

    Any other whole weight that an adapter holds must be a copy of the model's own.
    """
    trained = {}
    for folder in folders:
        config: Any = PeftConfig.from_pretrained(str(folder))
        endings = config.modules_to_save or []
        if config.ensure_weight_tying and model.config.tie_word_embeddings:
            tied = ["embed_tokens", "lm_head"]
            endings = [*endings, *(tied if set(tied) & set(endings) else [])]
        for key, tensor in _saved(folder).items():
            name = key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")
            if "lora_" in name:
                continue
            if any(f"{ending}." in name for ending in endings):
                trained[name] = tensor
            elif not torch.equal(model.get_parameter(name).to(tensor.dtype), tensor):
                raise StageError(f"the adapter in {folder} holds another {name} than the model")
    return trained


def _saved(folder: Path) -> dict[str, Tensor]:
    stored = load_peft_weights(str(folder), device="cpu")
    return {adapter_name(key): tensor for key, tensor in stored.items()}
