"""Loads the original files with transformers and PEFT. Shares no code with the converter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging as transformers_logging

from enginesmith.errors import StageError

# The rest is for activations and logits, and for layers on their way through.
_SHARE_FOR_WEIGHTS = 0.7

MemoryBudget = dict[int | str, int]


def free_memory() -> MemoryBudget:
    free: MemoryBudget = {
        gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())
    }
    free["cpu"] = psutil.virtual_memory().available
    return {device: int(_SHARE_FOR_WEIGHTS * size) for device, size in free.items()}


def load_original(
    model_dir: Path, adapters: Mapping[str, Path], memory: MemoryBudget, offload_dir: Path
) -> Any:
    """In float32: on the GPUs as far as it fits, then in main memory, then on disk."""
    transformers_logging.disable_progress_bar()
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        model_dir,
        dtype=torch.float32,
        device_map="auto",
        max_memory=memory,
        offload_folder=offload_dir,
        trust_remote_code=False,
        weights_only=True,
        local_files_only=True,
        output_loading_info=True,
    )
    model, outcome = loaded
    if missing := sorted(outcome["missing_keys"]):
        raise StageError(f"the model's files lack {len(missing)} tensors, such as {missing[0]}")
    model.generation_config = GenerationConfig()  # greedy, whatever the model's own says
    wrapper: Any = None
    for name, folder in adapters.items():
        config = PeftConfig.from_pretrained(str(folder))
        config.base_model_name_or_path = model.name_or_path  # PEFT warns of any other
        if wrapper is None:
            wrapper = get_peft_model(model, config, name)
        else:
            wrapper.add_adapter(name, config)
        _place_adapter(model, name)
        stored = load_peft_weights(str(folder), device="cpu")
        weights = {key: tensor.float() for key, tensor in stored.items()}
        result: Any = set_peft_model_state_dict(wrapper, weights, name)
        if unused := result.unexpected_keys:
            raise StageError(f"the model has no place for {unused[0]} of the adapter in {folder}")
    return model.eval()


def _place_adapter(model: Any, name: str) -> None:
    """Beside an offloaded layer PEFT leaves it on the meta device, where loading does nothing."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and name in layer.lora_A:
            base: Any = layer.get_base_layer()
            if base.weight.is_meta:
                for half in (layer.lora_A[name], layer.lora_B[name]):
                    half.to_empty(device=base._hf_hook.execution_device)


def stored_dtypes(model_dir: Path) -> set[str]:
    """Of the weights, by safetensors' names. Empty for other formats."""
    found = set()
    for path in model_dir.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            slices = map(file.get_slice, file.keys())
            found |= {each.get_dtype() for each in slices if len(each.get_shape()) == 2}
    return found
