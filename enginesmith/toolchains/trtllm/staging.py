"""A view of a Hugging Face model that the transformers 4 beside TensorRT-LLM reads rightly."""

from pathlib import Path
from typing import Any

from enginesmith.files import read_json, write_json
from enginesmith.model.attention import older_rope_keys
from enginesmith.model.fields import Fields
from enginesmith.model.spec import ModelSpec


def stage_model(source: Path, folder: Path, model: ModelSpec) -> None:
    """Fill `folder` with links to the model's files, and with its configs in older spellings.

    Upstream trusts a repository's code, so the view neither holds nor names any.
    """
    folder.mkdir(parents=True)
    for path in source.iterdir():
        if path.name in ("config.json", "tokenizer_config.json"):
            config = read_json(path)
            config.pop("auto_map", None)
            is_model = path.name == "config.json"
            older = _model_config(config, model) if is_model else _tokenizer_config(config)
            write_json(folder / path.name, older)
        elif path.is_file() and path.suffix != ".py":
            (folder / path.name).symlink_to(path.resolve())


def _model_config(config: dict[str, Any], model: ModelSpec) -> dict[str, Any]:
    config["architectures"] = [model.architecture]  # without any prefix that a trainer left
    if model.family and (config.get("rope_parameters") or config.get("rope_scaling")):
        config |= {"rope_theta": model.rope_base, "rope_scaling": model.rope_scaling}
    else:
        config |= older_rope_keys(Fields(config, "The model's config.json"))
    config.pop("rope_parameters", None)
    # A model whose weights are really quantized was refused, so this can only be a leftover.
    config.pop("quantization_config", None)
    if "dtype" in config:
        config["torch_dtype"] = config.pop("dtype")
    kinds = config.get("layer_types") or ()
    if model.architecture == "Gemma3ForCausalLM" and "full_attention" in kinds:
        # Upstream chooses each layer's RoPE base by this number, which defaults to 6.
        config["sliding_window_pattern"] = kinds.index("full_attention") + 1
    return config


def _tokenizer_config(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes a mapping
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
