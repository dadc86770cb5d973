"""Draft-target decoding: a small model proposes tokens, and the target checks them in one step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .adapters import Engine
from .protocol import Arrays, int32, scalar, unpack_words

# What the draft shares with the target. It gets no adapter, no end id and no stop words.
_SHARED = ("runtime_top_k", "runtime_top_p", "temperature", "repetition_penalty", "pad_id")
_SEEDS = ("seed", "random_seed")
_MINIMUMS = ("min_tokens", "min_length")


@dataclass(frozen=True)
class DraftLimits:
    tokens: int
    """The most that the target checks at a time."""
    max_input_len: int
    """Of both engines: each round sends them the prompt and all of the answer so far."""
    max_seq_len: int
    """Of the draft."""


class Speculation:
    """Answers one request as the target alone would, a few tokens at a time."""

    def __init__(self, target: Engine, draft: Engine, limits: DraftLimits, tokens: int) -> None:
        self._target, self._draft, self._limits, self._tokens = target, draft, limits, tokens
        self.drafted = 0
        self.accepted = 0

    def generate(self, inputs: Arrays) -> Iterator[list[int]]:
        """The new ids of each round."""
        prompt: list[int] = inputs["input_ids"][0].tolist()
        stop_words = unpack_words(inputs, "stop_words_list")
        answer: list[int] = []
        while (left := scalar(inputs, "request_output_len") - len(answer)) > 0:
            sequence = prompt + answer
            count = min(self._tokens, left - 1, self._limits.max_seq_len - len(sequence))
            count = min(count, self._limits.max_input_len - len(sequence) - 1)
            request = _continued(inputs, len(answer))
            if count > 0:
                shared = {name: request[name] for name in _SHARED + _SEEDS if name in request}
                proposed = _extend(self._draft, shared, sequence, count)
                request["draft_input_ids"] = int32([proposed])
                new = _extend(self._target, request, sequence, len(proposed) + 1)
            else:  # no room for another round, so the target finishes alone
                proposed, new = [], _extend(self._target, request, sequence, left)
            pairs = enumerate(zip(proposed, new, strict=False))
            agreed = next((i for i, (a, b) in pairs if a != b), min(len(proposed), len(new)))
            self.drafted += len(proposed)
            self.accepted += agreed
            stop = _first_stop(answer, new, stop_words)
            yield new[:stop]
            # The target always adds a token of its own, unless that token was the end id.
            if stop is not None or not proposed or len(new) == agreed:
                return
            answer += new


def _continued(inputs: Arrays, done: int) -> Arrays:
    """The request for the rest of an answer that has `done` tokens."""
    request = dict(inputs)
    for name in inputs.keys() & _SEEDS:  # one seed would draw the same number in every round
        request[name] = inputs[name] + np.uint64(done)
    for name in inputs.keys() & _MINIMUMS:
        request[name] = int32([[max(1, scalar(inputs, name) - done)]])
    return request


def _extend(engine: Engine, inputs: Arrays, sequence: list[int], count: int) -> list[int]:
    (reply,) = engine(
        inputs
        | {
            "input_ids": int32([sequence]),
            "input_lengths": int32([[len(sequence)]]),
            "request_output_len": int32([[count]]),
            "streaming": np.array([[False]]),
            "exclude_input_in_output": np.array([[False]]),
        }
    )
    new: list[int] = reply["output_ids"][0, 0, : scalar(reply, "sequence_length")].tolist()
    return new[len(sequence) :]


def _first_stop(answer: list[int], new: list[int], stop_words: list[list[int]]) -> int | None:
    """How many new ids lead to the end of a stop word, which may begin in an earlier round."""
    for count in range(1, len(new) + 1):
        ids = answer + new[:count]
        if any(ids[-len(word) :] == word for word in stop_words):
            return count
    return None
