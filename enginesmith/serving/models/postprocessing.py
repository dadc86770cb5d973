"""The `postprocessing` model: each beam's token ids to text."""

from typing import Any

import numpy as np

from .protocol import Arrays
from .tensors import ModelConfig, answer_each, release_tensors
from .text import load_tokenizer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = ModelConfig(args)
        has_tokenizer = "tokenizer_dir" in config
        self._tokenizer = load_tokenizer(config.path("tokenizer_dir")) if has_tokenizer else None
        self._skip_special_tokens: bool = config.value("skip_special_tokens")

    def execute(self, requests: list[Any]) -> list[Any]:
        return answer_each(requests, self._decode_all)

    def finalize(self) -> None:
        release_tensors()

    def _decode_all(self, inputs: Arrays) -> Arrays:
        texts = [
            [self._decode(ids[:length].tolist()) for ids, length in zip(*row, strict=True)]
            for row in zip(inputs["TOKENS_BATCH"], inputs["SEQUENCE_LENGTH"], strict=True)
        ]
        return {"OUTPUT": np.array(texts, object)}

    def _decode(self, ids: list[int]) -> bytes:
        if self._tokenizer is None:
            return b""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=self._skip_special_tokens)
        return text.encode()
