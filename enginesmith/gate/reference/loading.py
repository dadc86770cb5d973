"""Loads the original files with transformers and PEFT, and never with the converter."""

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, set_peft_model_state_dict
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import logging as transformers_logging

from enginesmith.errors import StageError
from enginesmith.gate.reference.adapter_files import lora_weights, trained_modules


def load_original(
    model_dir: Path, replacements: Iterable[tuple[str, Tensor]] = (), adapters: Iterable[Path] = ()
) -> Any:
    """Load the model in its stored dtype. Its weights stay mapped from their files until used.

    `replacements` are weights, by parameter name, that take the place of the stored ones. So do
    the modules that `adapters` trained whole.
    """
    transformers_logging.disable_progress_bar()
    local: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    config = AutoConfig.from_pretrained(model_dir, **local)
    # The fused attention kernel cannot cap its scores, as Gemma 2 does.
    is_capped = getattr(config, "attn_logit_softcapping", None)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        model_dir,
        dtype=_stored_dtype(model_dir),
        attn_implementation="eager" if is_capped else None,
        experts_implementation="eager",
        weights_only=True,
        output_loading_info=True,
        **local,
    )
    model, outcome = loaded
    if missing := sorted(outcome["missing_keys"]):
        raise StageError(f"the model's files lack {len(missing)} tensors, such as {missing[0]}")
    model.generation_config = GenerationConfig()  # greedy, whatever the model's own says
    if scale := getattr(embedding := model.get_input_embeddings(), "scalar_embed_scale", None):
        embedding.embed_scale = torch.tensor(scale)  # Gemma's was rounded to the stored dtype
    for name, weight in chain(trained_modules(model, adapters).items(), replacements):
        owner, _, attribute = name.rpartition(".")
        if weight.shape != (shape := model.get_parameter(name).shape):
            raise StageError(f"{name} is {tuple(shape)}, but was given as {tuple(weight.shape)}")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(weight))
    return model.eval().requires_grad_(False)


def load_adapters(model: Any, folders: Mapping[str, Path]) -> dict[str, Any]:
    """Return PEFT's layers for adapters that act together, by the path of the module they wrap.

    The model is left as it was. PEFT walks all that a model holds for every adapter that it adds,
    so keeping each adapter apart is what makes a hundred of them cost a hundred times one.
    """
    plain = dict(model.named_modules())
    wrapper: Any = None
    for name, folder in folders.items():
        config: Any = PeftConfig.from_pretrained(str(folder))
        config.modules_to_save = None  # `load_original` has put them in
        config.base_model_name_or_path = model.name_or_path  # PEFT warns of any other
        if wrapper is None:
            wrapper = get_peft_model(model, config, name)
        else:
            wrapper.add_adapter(name, config)
        for path, weight in model.named_parameters():
            if ".lora_" in path:  # PEFT puts it beside the base weight, and may round it likewise
                weight.data = weight.data.to("cpu", torch.float32)
        result: Any = set_peft_model_state_dict(wrapper, lora_weights(folder), name)
        if unused := result.unexpected_keys:
            raise StageError(f"the model has no place for {unused[0]} of the adapter in {folder}")
    if wrapper is None:
        return {}
    wrapper.base_model.set_adapter(list(folders), inference_mode=True)
    del model.peft_config
    layers = {}
    for path, module in plain.items():
        if (found := model.get_submodule(path)) is not module:
            layers[path] = found.eval().requires_grad_(False)
            model.set_submodule(path, module)
    return layers


def _stored_dtype(model_dir: Path) -> torch.dtype:
    """Return the dtype that holds every weight exactly. A model's config often names another."""
    files = [*model_dir.glob("*.safetensors")] or model_dir.glob("pytorch_model*.bin")
    found = {
        tensor.dtype
        for path in files
        for name, tensor in load_state_dict(str(path), map_location="meta").items()
        if tensor.is_floating_point() and not name.endswith("inv_freq")
    }
    return found.pop() if found in ({torch.float16}, {torch.bfloat16}) else torch.float32
