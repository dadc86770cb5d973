"""An adapter of zeros that is loaded and never asked for."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from enginesmith.engine.info import EngineInfo
from enginesmith.errors import InputError
from enginesmith.files import write_json
from enginesmith.lora.modules import MODULES, peft_keys


def write_placeholder(folder: Path, engine: EngineInfo) -> Path:
    assert engine.lora is not None
    module = next((m for m in MODULES if m.name in engine.lora.modules), None)
    if module is None:
        raise InputError(
            f"The runners load a LoRA engine only with an adapter, and none can be made for "
            f"{', '.join(engine.lora.modules)}. Validate it with --runtime executor or triton."
        )
    write_json(
        folder / "adapter_config.json",
        {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [module.peft_name]},
    )
    # The runners read its rank and split it, but never compare its widths with the model's.
    width = engine.config["pretrained_config"]["hidden_size"]
    a, b = peft_keys(0, module)
    tensors = {a: np.zeros((1, width), np.float16), b: np.zeros((width, 1), np.float16)}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
