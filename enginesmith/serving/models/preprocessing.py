"""The `preprocessing` model: text to the engine's tensors, within the engine's limits."""

from typing import Any

import numpy as np

from .protocol import (
    NO_END_ID,
    Array,
    Arrays,
    RequestError,
    int32,
    listed,
    pack_words,
    padded,
    scalar,
    split_rows,
)
from .tensors import ModelConfig, answer_each, release_tensors
from .text import encode, load_tokenizer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = ModelConfig(args)
        has_tokenizer = "tokenizer_dir" in config
        self._tokenizer = load_tokenizer(config.path("tokenizer_dir")) if has_tokenizer else None
        self._add_special_tokens: bool = config.value("add_special_tokens")
        self._end_ids: list[int] = config.value("end_ids")
        self._pad_id: int = config.value("pad_id")
        self._vocab_size: int = config.value("vocab_size")
        self._max_input_len: int = config.value("max_input_len")
        self._max_seq_len: int = config.value("max_seq_len")

    def execute(self, requests: list[Any]) -> list[Any]:
        return answer_each(requests, self._prepare)

    def finalize(self) -> None:
        release_tensors()

    def _prepare(self, inputs: Arrays) -> Arrays:
        rows = split_rows(inputs)
        prompts = [self._prompt(row) for row in rows]
        end_ids = [self._ends(row) for row in rows]
        # A request has room for one end id, so the others become one-token stop words.
        stop_words = [
            self._words(row, "STOP_WORDS_DICT") + [[id_] for id_ in ends[1:]]
            for row, ends in zip(rows, end_ids, strict=True)
        ]
        return {
            "INPUT_ID": padded(prompts, self._pad_id),
            "REQUEST_INPUT_LEN": int32([[len(prompt)] for prompt in prompts]),
            "REQUEST_OUTPUT_LEN": inputs["REQUEST_OUTPUT_LEN"],
            "STOP_WORDS_IDS": pack_words(stop_words),
            "BAD_WORDS_IDS": pack_words([self._words(row, "BAD_WORDS_DICT") for row in rows]),
            "EMBEDDING_BIAS": np.stack([self._bias(row) for row in rows]),
            "OUT_END_ID": int32([ends[:1] or [NO_END_ID] for ends in end_ids]),
            "OUT_END_IDS": padded(end_ids, NO_END_ID),
            "OUT_PAD_ID": int32([[scalar(row, "PAD_ID", self._pad_id)] for row in rows]),
        }

    def _prompt(self, row: Arrays) -> list[int]:
        if ("QUERY" in row) == ("QUERY_IDS" in row):
            raise RequestError("Send the prompt either as text_input or as prompt_token_ids.")
        if "QUERY" in row:
            ids = encode(self._tokenizer, scalar(row, "QUERY"), self._add_special_tokens)
        else:
            ids = row["QUERY_IDS"][0].tolist()
        self._check_ids(ids, "The prompt")
        wanted = scalar(row, "REQUEST_OUTPUT_LEN")
        if not ids:
            raise RequestError("The prompt is empty.")
        if wanted < 1:
            raise RequestError(f"max_tokens must be at least 1, not {wanted}.")
        if len(ids) > self._max_input_len:
            raise RequestError(
                f"The prompt has {len(ids)} tokens, over this engine's limit of "
                f"{self._max_input_len} (max_input_len). Shorten it."
            )
        # The backend would cut the answer short and only log it.
        if len(ids) + wanted > self._max_seq_len:
            raise RequestError(
                f"{len(ids)} prompt tokens + max_tokens {wanted} = {len(ids) + wanted}, over this "
                f"engine's limit of {self._max_seq_len} (max_seq_len). Ask for at most "
                f"{self._max_seq_len - len(ids)} tokens, or shorten the prompt."
            )
        return ids

    def _ends(self, row: Arrays) -> list[int]:
        if "END_IDS" in row:
            ends = row["END_IDS"][0].tolist()
        elif (asked := scalar(row, "END_ID")) == NO_END_ID:
            ends = []
        else:
            # Clients copy an end_id from examples; that must not switch the model's own off.
            ends = ([] if asked is None else [asked]) + self._end_ids
        self._check_ids(ends, "The list of end ids")
        return list(dict.fromkeys(ends))

    def _check_ids(self, ids: list[int], what: str) -> None:
        if outside := [id_ for id_ in ids if not 0 <= id_ < self._vocab_size]:
            raise RequestError(
                f"{what} holds token id {outside[0]}; this model's run from 0 to "
                f"{self._vocab_size - 1}."
            )

    def _words(self, row: Arrays, name: str) -> list[list[int]]:
        words = [encode(self._tokenizer, word, False) for word in listed(row, name) if word]
        return [ids for ids in words if ids]

    def _bias(self, row: Arrays) -> Array:
        words, weights = (listed(row, f"EMBEDDING_BIAS_{name}") for name in ("WORDS", "WEIGHTS"))
        if len(words) != len(weights):
            raise RequestError(
                f"There are {len(words)} embedding_bias_words but {len(weights)} weights."
            )
        bias = np.zeros(self._vocab_size if len(words) else 0, np.float32)
        for word, weight in zip(words, weights, strict=True):
            bias[encode(self._tokenizer, word, False)] += weight
        return bias
