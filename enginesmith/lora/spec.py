"""What an adapter changes and by how much, read from its config by PEFT's rules."""

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from enginesmith.engine.info import LoraCapacity
from enginesmith.errors import InputError
from enginesmith.files import read_json
from enginesmith.lora.features import MERGE_FIRST, check_features
from enginesmith.lora.modules import EMBEDDING, HEAD, MODULES, Module, layer_path
from enginesmith.model.fields import Fields
from enginesmith.model.spec import ModelSpec

MAX_RANK = 4096
_SHARED = (
    "and all requests share that part of the model, so the adapter cannot be chosen by request. "
    "Merge it: set `merge: true`, or use `convert --merge`."
)
# PEFT's own names for the heads of other tasks, which it skips in a model that has none.
_OTHER_HEADS = ("classifier", "score")


@dataclass(frozen=True)
class Target:
    """A module that an adapter changes."""

    layer: int
    module: Module
    rank: int
    scale: float

    @property
    def path(self) -> str:
        return layer_path(self.layer, self.module)


@dataclass(frozen=True)
class AdapterSpec:
    """What an adapter's config says that it does to one model."""

    targets: tuple[Target, ...]
    """In upstream's order of rows: by name as text, so layer 10 comes before layer 2."""
    warnings: tuple[str, ...]
    modules_to_save: tuple[str, ...] = ()
    """Endings of the paths of modules that were trained whole."""

    @property
    def capacity(self) -> LoraCapacity:
        return LoraCapacity(
            modules=tuple(sorted({target.module.name for target in self.targets})),
            max_rank=max(target.rank for target in self.targets),
        )


def read_adapter(folder: Path, model: ModelSpec, *, merged: bool = False) -> AdapterSpec:
    """Read adapter_config.json alone. Only a `merged` adapter may change what requests share."""
    path = folder / "adapter_config.json"
    if not path.is_file():
        raise InputError(f"{folder} has no {path.name}. Give the folder that PEFT saved.")
    config = Fields(read_json(path), f"The adapter's {path.name}")
    warnings = check_features(config, model)
    whole = tuple(name for name in config.texts("modules_to_save") if name not in _OTHER_HEADS)
    if whole and not merged:
        raise config.refusal("modules_to_save", f"That replaces {whole[0]}, {_SHARED}")
    tables = (EMBEDDING.name, HEAD.name)
    if model.tied_embeddings and config.flag("ensure_weight_tying"):
        whole += tables if any(name.endswith(tables) for name in whole) else ()
    try:
        targets = _find_targets(config, model)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"{config.origin} holds an invalid regular expression in target_modules, "
            f"exclude_modules or a pattern: {error}. Correct it."
        ) from None
    for target in targets:
        if target.module in (EMBEDDING, HEAD) and not merged:
            raise config.refusal("target_modules", f"That includes {target.path}, {_SHARED}")
    return AdapterSpec(tuple(sorted(targets, key=lambda t: t.path)), tuple(warnings), whole)


def _find_targets(config: Fields, model: ModelSpec) -> list[Target]:
    layers = range(model.num_layers)
    for name in model.other_modules:
        if any(_is_targeted(config, f"model.layers.{layer}.{name}", layer) for layer in layers):
            kind = "fused module" if re.search("qkv|gate_up|query_key|c_attn", name) else "module"
            raise config.refusal(
                "target_modules",
                f"That includes {name}, a {kind} of {model.architecture} that enginesmith cannot "
                f"pack. {MERGE_FIRST}",
            )
    # Like PEFT, skip the names that this model has no module for.
    modules = [module for module in MODULES if module.path in model.projections]
    targets = [
        _target(config, layer, module)
        for layer in layers
        for module in modules
        if _is_targeted(config, layer_path(layer, module), layer)
    ]
    shared = {
        each: _target(config, 0, each)
        for each in (EMBEDDING, HEAD)
        if _is_targeted(config, each.path, None)
    }
    if shared and model.tied_embeddings and config.flag("ensure_weight_tying"):
        first = next(iter(shared.values()))
        shared = {each: replace(first, module=each) for each in (EMBEDDING, HEAD)}
    if not modules:
        raise InputError(f"enginesmith packs no adapters for {model.architecture}. {MERGE_FIRST}")
    if not targets and not shared:
        raise config.refusal(
            "target_modules",
            f"That selects none of {', '.join(module.peft_name for module in modules)} in the "
            f"model's {model.num_layers} layers. Check that the adapter was made for this model.",
        )
    return [*targets, *shared.values()]


def _target(config: Fields, layer: int, module: Module) -> Target:
    path = layer_path(layer, module)
    ranks, key = _setting(config, "r", "rank_pattern", path)
    rank = ranks.count(key, 8, most=MAX_RANK)
    alphas, key = _setting(config, "lora_alpha", "alpha_pattern", path)
    divisor = math.sqrt(rank) if config.flag("use_rslora") else rank
    return Target(layer, module, rank, alphas.number(key, 8) / divisor)


def _is_targeted(config: Fields, path: str, layer: int | None) -> bool:
    if _selects(config, "exclude_modules", path):
        return False
    selection = config.get("target_modules")
    if selection is None:
        return path.endswith(("q_proj", "v_proj"))
    if isinstance(selection, str) and selection.lower() == "all-linear":
        return layer is not None
    if not _selects(config, "target_modules", path):
        return False
    if isinstance(selection, str) or path in selection:
        return True
    layers = config.get("layers_to_transform", [])
    layers = layers if isinstance(layers, list) else [layers]
    if not all(type(index) is int for index in layers):
        raise config.expected("layers_to_transform", "a layer's number or a list of them")
    return not layers or layer in layers


def _selects(config: Fields, name: str, path: str) -> bool:
    """Text is a regular expression for the whole path; a list holds endings of paths."""
    if isinstance(pattern := config.get(name), str):
        return re.fullmatch(pattern, path) is not None
    return f".{path}".endswith(tuple(f".{ending}" for ending in config.texts(name)))


def _setting(config: Fields, name: str, overrides: str, path: str) -> tuple[Fields, str]:
    """Where this module's value is: under the first pattern that matches, else at `name`."""
    patterns = config.section(overrides)
    for pattern in patterns.values:
        if _as_ending(pattern).match(path):
            return patterns, pattern
    return config, name


@lru_cache(maxsize=8192)  # a pattern for each module of a large model overflows re's own cache
def _as_ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")
