"""What a server says of itself in /v1/models: its software, its models and its context."""

from dataclasses import dataclass
from typing import Any

from enginesmith.engine.openai_client import OpenAIClient, Refusal
from enginesmith.errors import InputError, StageError, did_you_mean

LLAMA_CPP, TRTLLM, SGLANG, VLLM = "llama.cpp", "trtllm-serve", "SGLang", "vLLM"
OURS, UNKNOWN = "enginesmith", "an OpenAI-compatible server"
QUESTION_SECONDS = 30
"""How long a server may take to answer what needs no computing."""

_OWNERS = {
    "llamacpp": LLAMA_CPP,
    "tensorrt_llm": TRTLLM,
    "sglang": SGLANG,
    "vllm": VLLM,
    "enginesmith": OURS,
}


@dataclass(frozen=True)
class Listing:
    """The model to judge, among those that a server lists."""

    software: str
    model: str
    """The server's name for it."""
    names: tuple[str, ...] = ()
    """Every name that the server lists, with those of adapters."""
    context: int | None = None
    bits_per_weight: float | None = None
    """Only llama.cpp tells."""


def read_listing(client: OpenAIClient, url: str, original: str, chosen: str | None) -> Listing:
    """Ask a server for its models, and pick `chosen`, the only one, or one named as `original`."""
    cards = _cards(client, url, optional=chosen is not None)
    name = chosen or _base_model(cards, original)
    if cards and name not in cards:
        raise InputError(f"The server has no model '{name}'.{did_you_mean(name, cards)}")
    card = cards.get(name, {})
    meta = card.get("meta") or {}
    has_size = meta.get("size") and meta.get("n_params")
    return Listing(
        software=_OWNERS.get(str(card.get("owned_by")), UNKNOWN),
        model=name,
        names=tuple(cards),
        context=card.get("max_model_len") or meta.get("n_ctx"),
        bits_per_weight=8 * meta["size"] / meta["n_params"] if has_size else None,
    )


def refused_key(refusal: Refusal) -> InputError:
    """Return the error for a server that wants another API key."""
    return InputError(
        f"The server refuses the request with status {refusal.status}: {refusal!s:.200}\n"
        "Set ENGINESMITH_API_KEY to its key."
    )


def _cards(client: OpenAIClient, url: str, optional: bool) -> dict[str, dict[str, Any]]:
    try:
        return {card["id"]: card for card in client.call("/models", None, QUESTION_SECONDS)["data"]}
    except Refusal as refusal:
        if refusal.status in (401, 403):
            raise refused_key(refusal) from None
        if refusal.status >= 500:
            raise StageError(f"The server at {url} is not ready: {refusal!s:.200}") from None
        why = f"status {refusal.status}: {refusal!s:.200}"
    except StageError as error:
        raise StageError(f"{error}\nCheck that a server is running at {url}.") from None
    except (KeyError, TypeError):
        why = "its reply has another shape"
    if optional:
        return {}
    raise InputError(
        f"{url}/models is not a list of models ({why}). Check the URL, or name the model with "
        "--served-model."
    )


def _base_model(cards: dict[str, dict[str, Any]], original: str) -> str:
    bases = [name for name, card in cards.items() if not card.get("parent")]
    wanted = original.rstrip("/").rpartition("/")[2].casefold()
    alike = [name for name in bases if name.rpartition("/")[2].casefold() == wanted]
    # vLLM lists one model once for each of its aliases.
    is_one = len({cards[name].get("root") or name for name in bases}) == 1
    if is_one or len(alike) == 1:
        return (alike or bases)[0]
    raise InputError(
        f"The server lists {len(bases)} models: {', '.join(bases[:20]) or 'none'}. Choose one "
        "with --served-model."
    )
