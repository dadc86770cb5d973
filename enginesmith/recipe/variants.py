"""The `variants` key: each variant is laid over the rest of the recipe, key by key."""

from collections.abc import Mapping
from typing import Any

from enginesmith.errors import InputError
from enginesmith.serving.parameters import TRANSLATED, read_template_call
from enginesmith.toolchains.flags import read_flags
from enginesmith.values import check_name

MAX_VARIANTS = 32

# The sections that may be written as one word, and the key that the word stands for.
_SHORT_FORMS = {"toolchain": "name", "quantization": "method", "draft": "model"}


def split_variants(data: Any, origin: str) -> tuple[Any, dict[str, dict[str, Any]]]:
    """Return a recipe's data without `variants`, and the whole data of each variant by name."""
    if not isinstance(data, dict):
        return data, {}
    base = {key: value for key, value in data.items() if key != "variants"}
    variants = {} if data.get("variants") is None else data["variants"]
    if not isinstance(variants, dict):
        raise InputError(
            f"{origin}: variants: expected a mapping from names to keys, such as "
            "`tp2: {tp_size: 2}`."
        )
    if len(variants) > MAX_VARIANTS:
        raise InputError(
            f"{origin} has {len(variants):,} variants, over the limit of {MAX_VARIANTS}."
        )
    whole = {}
    for name, keys in variants.items():
        where = f"{origin}: variants.{check_name(str(name), f'{origin}: variants')}"
        if not isinstance(keys, dict | None):
            raise InputError(f"{where}: expected a mapping of the keys that differ.")
        if shared := sorted({"name", "variants"} & set(keys or ())):
            raise InputError(f"{where}: only the recipe itself can have `{shared[0]}`. Remove it.")
        try:
            whole[str(name)] = lay_over(base, keys or {})
        except (InputError, ValueError) as error:
            raise InputError(f"{where}: {error}") from None
    return base, whole


def lay_over(
    base: Mapping[str, Any], keys: Mapping[str, Any], path: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return `base` with `keys` in it. Mappings merge, null removes a key, and the rest replace."""
    merged = dict(base)
    for key, value in keys.items():
        if value is None:
            merged.pop(key, None)
            continue
        below, above = (_as_mapping((*path, key), each) for each in (base.get(key), value))
        if isinstance(above, dict) and (isinstance(below, dict) or isinstance(value, dict)):
            value = lay_over(below if isinstance(below, dict) else {}, above, (*path, key))
        merged[key] = value
    return merged


def _as_mapping(path: tuple[str, ...], value: Any) -> Any:
    """Spell out a section's other forms, so that two ways to write one key meet."""
    match path, value:
        case (("build",) | ("draft", "build"), str()):
            return read_flags(value)
        case (("build",) | ("draft", "build"), dict()):  # `read_flags` would drop a null
            return {str(flag).lstrip("-").replace("-", "_"): each for flag, each in value.items()}
        case (("serving",), str()):
            return _as_mapping(path, read_template_call(value))
        case (("serving",), dict()):
            return _in_our_names(value)
        case (("adapters", _), str()):
            return {"source": value}
        case ((section,), str()) if section in _SHORT_FORMS:
            return {_SHORT_FORMS[section]: value}
    return value


def _in_our_names(serving: dict[str, Any]) -> dict[str, Any]:
    """Leave a setting that has several of its names as it is, for `translate` to reconcile."""
    ours = [TRANSLATED.get(name, name) for name in serving]
    return {
        name if ours.count(our) > 1 else our: value
        for our, (name, value) in zip(ours, serving.items(), strict=True)
    }
