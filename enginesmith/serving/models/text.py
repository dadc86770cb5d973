"""Between text and token ids."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .protocol import RequestError


def load_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(tokenizer: Any, text: str | bytes, add_special_tokens: bool) -> list[int]:
    if tokenizer is None:
        raise RequestError("This model has no tokenizer. Send prompt_token_ids instead of text.")
    try:
        text = text.decode() if isinstance(text, bytes) else text
    except UnicodeDecodeError as error:
        raise RequestError(f"The text is not UTF-8, from byte {error.start}.") from None
    # Unlike `encode`, this lets other threads run meanwhile.
    (encoding,) = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encoding.ids
    # Chat templates write BOS themselves. Only tokens that the tokenizer added have no sequence.
    if encoding.sequence_ids[:2] == [None, 0] and ids[0] == ids[1]:
        return ids[1:]
    return ids


class TextStream:
    """Turns ids into pieces of text that join to the text of them all.

    A token decoded alone can be part of a character, or lose its leading space. So new ids are
    decoded behind those of the previous piece, and wait while the last character is incomplete.
    NVIDIA's image for TensorRT-LLM 0.16 has tokenizers 0.20, which is too old for `DecodeStream`.
    """

    def __init__(
        self, decode_each: Callable[[list[list[int]]], list[str]], context: Sequence[int] = ()
    ) -> None:
        self._decode_each = decode_each
        self._context = list(context)
        self._waiting: list[int] = []

    def add(self, ids: Sequence[int], *, last: bool = False) -> str:
        self._waiting += ids
        if not self._waiting:
            return ""
        before, after = self._decode_each([self._context, self._context + self._waiting])
        piece = after[len(before) :]
        if not last and (not piece or piece.endswith("\ufffd")):
            return ""
        self._context, self._waiting = self._waiting, []
        return piece
