"""Finds and checks the weight files of a model or an adapter, from their headers."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from enginesmith.errors import InputError
from enginesmith.files import LFS_POINTER, read_json
from enginesmith.model import safetensors_file
from enginesmith.model.names import (
    EMBEDDING,
    HEAD,
    cause_of_mismatch,
    model_name,
    other_format,
    renamed,
)
from enginesmith.model.stored import DamagedFileError, StoredTensor

# In the order in which transformers and PEFT look for them.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
START_UNQUANTIZED = (
    "so neither a converter nor the reference reads them. Start from the unquantized model, and "
    "set `quantization` in a tensorrt_llm recipe."
)
FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")
_WEIGHT_ENDINGS = ("weight", "weight_packed", "_blocks")
# transformers skips these too: RoPE tables, which it computes, and the value head of PPO training.
_UNUSED = re.compile(r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$|^v_head\.")


def check_weight_files(folder: Path) -> None:
    """Refuse a model of any architecture whose weights are missing, damaged or quantized."""
    tensors = read_tensors(folder)
    # Some architectures store masks and positions, which are not floats and not weights.
    _refuse_quantized({n: t for n, t in tensors.items() if n.endswith(_WEIGHT_ENDINGS)})


def read_model_tensors(folder: Path, tied: bool) -> dict[str, StoredTensor]:
    """A Llama-like model's tensors under their usual names, with both of a tied pair."""
    found = renamed(read_tensors(folder), model_name)
    if tied and (shared := found.get(EMBEDDING) or found.get(HEAD)):
        found = {EMBEDDING: shared, HEAD: shared} | found
    return {name: tensor for name, tensor in found.items() if not _UNUSED.search(name)}


def read_tensors(folder: Path, names: Sequence[str] = MODEL_FILES) -> dict[str, StoredTensor]:
    """Every tensor in the first of `names` that the folder holds, or in the shards it lists."""
    entry = next((folder / name for name in names if (folder / name).exists()), None)
    if entry is None:
        raise no_weights(str(folder), names, [path.name for path in folder.glob("*")])
    if entry.suffix != ".json":
        return _read_file(entry)
    index = _read_index(entry)
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(index.values())):
        for name, tensor in _read_file(folder / shard).items():
            if (first := tensors.setdefault(name, tensor)) is not tensor:
                raise InputError(
                    f"Both {first.path.name} and {shard} hold {name!r}, so they come from "
                    "different saves. Download or save the model again, into an empty folder."
                )
    for name, shard in index.items():
        if name not in tensors:
            raise InputError(
                f"{entry.name} lists {name!r} in {shard}, but that tensor is missing. Download or "
                "save the model again, into an empty folder."
            )
    return tensors


def no_weights(source: str, wanted: Sequence[str], files: Collection[str]) -> InputError:
    """The error for a source that holds `files`, but none of the weight files `wanted`."""
    cure = other_format(files) or " Save them with save_pretrained."
    return InputError(f"{source} has no weights: expected one of {', '.join(wanted)}.{cure}")


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise InputError(f"{path} has no weight_map. Download or save the model again.")
    for shard in index.values():
        if not isinstance(shard, str) or "/" in shard or not shard.isprintable():
            raise InputError(
                f"{path} lists the shard {shard!r}, but shards must lie in the model's own "
                "folder. Move it there and list it by name alone."
            )
    return index


def _read_file(path: Path) -> dict[str, StoredTensor]:
    try:
        if not path.is_file():
            raise InputError(f"The weight file {path} is missing. Download or copy it again.")
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            raise InputError(f"{path} is a git-lfs pointer, not the weights. Run `git lfs pull`.")
        if not start:
            raise DamagedFileError("it is empty")
        if path.suffix == ".safetensors":
            return safetensors_file.read_header(path)
        from enginesmith.model import pytorch_file

        return pytorch_file.read_header(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    except DamagedFileError as error:
        raise InputError(
            f"{path} is damaged or unusable: {error}. Download it again, or save it again as "
            "safetensors."
        ) from None


def check_shapes(
    tensors: Mapping[str, StoredTensor], expected: Mapping[str, tuple[int, ...]], config: str
) -> None:
    """The tensors must be exactly those that the file named `config` describes."""
    _refuse_quantized(tensors)
    stray = sorted(tensors.keys() - expected.keys())
    missing = sorted(expected.keys() - tensors.keys())
    problems = []
    if stray:
        problems.append(f"They hold {_some(stray)}, which conversion would drop.")
    if missing:
        problems.append(f"They are missing {_some(missing)}.")
    for name in sorted(expected.keys() & tensors.keys()):
        if tensors[name].shape != expected[name]:
            found, wanted = list(tensors[name].shape), list(expected[name])
            problems.append(f"{name!r} has shape {found}, not {wanted}.")
            break
    if problems:
        raise InputError(
            f"The weights do not match {config}. {' '.join(problems)} "
            + cause_of_mismatch(tensors, expected)
        )


def _refuse_quantized(tensors: Mapping[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOAT_DTYPES:
            raise InputError(
                f"{name!r} in {tensor.path.name} is {tensor.dtype}: the weights are already "
                f"quantized, {START_UNQUANTIZED}"
            )


def _some(names: Collection[str], shown: int = 3) -> str:
    listed = ", ".join(repr(name) for name in list(names)[:shown])
    return listed + (f" and {len(names) - shown} more" if len(names) > shown else "")
