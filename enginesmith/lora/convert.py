"""Packs an adapter, and regenerates a PEFT folder from the packed arrays."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from enginesmith.errors import InputError, StageError
from enginesmith.files import write_json
from enginesmith.lora.modules import BY_ID, layer_path, peft_keys
from enginesmith.lora.packed import Packed, read_packed, write_packed
from enginesmith.lora.tensors import read_adapter_tensors
from enginesmith.model.arrays import as_bytes
from enginesmith.model.safetensors_file import make_header
from enginesmith.model.spec import ModelSpec
from enginesmith.model.weights import read_model_tensors
from enginesmith.values import Dtype

LORA_VERSION = 1
"""Part of an adapter's key. Raise it when the same input would give other bytes."""


def convert_adapter(
    adapter_dir: Path,
    out: Path,
    *,
    model: ModelSpec,
    dtype: Dtype,
    peft: bool = True,
    base: Callable[[], Path] | None = None,
) -> None:
    """Write the two arrays into `out` and, with `peft`, the same numbers as a PEFT adapter.

    `base` gives the folder of the base model's weights. It is called only for an adapter that was
    saved with its embeddings, to check that they are unchanged.
    """
    tensors = read_adapter_tensors(adapter_dir, model)
    if tensors.copies:
        if base is None:
            raise InputError(
                "The adapter holds embeddings, and there are no base weights to compare them "
                "with. If they were not trained, save it with save_embedding_layers=False."
            )
        tensors.check_copies(read_model_tensors(base(), model.tied_embeddings))
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_packed(tensors.updates, out, dtype)
        if peft:
            _write_peft(read_packed(out), out, model, dtype)
    except OSError as error:
        raise StageError(f"Cannot write the adapter in {out.parent}: {error.strerror}.") from None


def _write_peft(packed: Packed, out: Path, model: ModelSpec, dtype: Dtype) -> None:
    """B is already scaled, so every reader must arrive at a scale of 1.

    TensorRT-LLM divides one alpha by each module's own rank and ignores alpha_pattern. So all
    modules are padded with zeros to one rank, which is also the alpha.
    """
    rank = int(packed.config[:, 2].max())
    targets = [(layer, BY_ID[module_id]) for module_id, layer, _ in packed.config.tolist()]
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, module in targets:
        outputs, inputs = module.shape(model)
        shapes.update(zip(peft_keys(layer, module), [(rank, inputs), (outputs, rank)], strict=True))
    with (out / "adapter_model.safetensors").open("wb") as file:
        file.write(make_header(shapes, dtype))
        for _, _, a, b in packed.unpack(model):
            spare = rank - len(a)
            file.write(as_bytes(np.pad(a, ((0, spare), (0, 0)))))
            file.write(as_bytes(np.pad(b, ((0, 0), (0, spare)))))
    names = sorted({module.peft_name for _, module in targets})
    if len(targets) < len(names) * model.num_layers:
        names = [layer_path(layer, module) for layer, module in targets]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": names,
        "use_rslora": False,
        "bias": "none",
        "modules_to_save": None,  # TensorRT-LLM needs the key
        "inference_mode": True,
    }
    write_json(out / "adapter_config.json", config)
